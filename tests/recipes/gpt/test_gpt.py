import math

import pytest
import torch

from tests.launch import REPO, records
from tests.quick import quick
from zerotrain.config.building import build
from zerotrain.config.files import read_config
from zerotrain.errors import InputError
from zerotrain.recipes.gpt import GPT, TextFile


@pytest.mark.parametrize(("size", "millions"), [("25m", 25), ("100m", 101), ("1b", 1316), ("7b", 6659), ("13b", 12854)])
def test_sizes(size, millions):
    with torch.device("meta"):
        model = build(read_config(REPO / "configs" / "gpt" / f"{size}.py")["model"], "model")
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6) == millions


def test_gpt2s_own_size_has_its_published_count():
    with torch.device("meta"):
        assert sum(p.numel() for p in GPT(12, 768, 12, 1024, 50257).parameters()) == 124_439_808


def test_a_token_does_not_see_later_ones():
    model, tokens = GPT(layers=2, width=16, heads=2), torch.arange(10)[None]
    before, after = model.predict(tokens), model.predict(tokens.index_fill(1, torch.tensor([6]), 99))
    assert torch.equal(before[:, :5], after[:, :5]) and (before[:, 5:] != after[:, 5:]).all()


def test_any_file_is_cut_into_windows_and_the_splits_do_not_overlap(tmp_path):
    content = bytes(range(200))
    (tmp_path / "a b.txt").write_bytes(content)
    train, val = (TextFile(str(tmp_path), length=8, split=split) for split in ("train", "val"))
    assert [token for i in range(len(train)) for token in train[i][:-1].tolist()] == list(range(176))
    assert [val[i].tolist() for i in range(len(val))] == [list(range(180, 189)), list(range(188, 197))]
    with pytest.raises(InputError, match="too few"):
        TextFile(str(tmp_path), length=500)


def test_it_learns_the_generated_language(tmp_path):
    small = ["model.layers=1", "model.width=64", "optimizer.lr=0.01", "train.tensorboard=False"]
    quick("train", "gpt/synthetic", "--steps", 120, "--work-dir", "run", "--cfg-options", *small, cwd=tmp_path)
    assert records(tmp_path / "run", "val")[0]["loss"] < math.log(4) + 0.3
