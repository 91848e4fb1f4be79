"""matplotlib is an extra. What would draw without it is refused before any work is done."""

import sys

import pytest
import torch

from tests.launch import run
from tests.project import one_message
from tests.quick import quick
from zerotrain.config.builtins import BUILTINS
from zerotrain.outputs.figures import check_drawing

SMALL = ["3dssd/synthetic", "--cfg-options", "engine.backend=torch", "data.train.size=4", "data.val.size=4"]
ON_WEIGHTS = [SMALL[0], "weights.pth"]


def hide_matplotlib():
    for name in ["matplotlib", *sys.modules]:
        if name.partition(".")[0] == "matplotlib":
            sys.modules[name] = None


@pytest.mark.parametrize(
    ("words", "user"),
    [
        (["train", *SMALL, "evaluation.pictures=1", "--work-dir", "out"], "evaluation.pictures"),
        (["eval", *ON_WEIGHTS, "--draw", "out"], "--draw"),
        (["predict", *ON_WEIGHTS, "scan.bin", "--out", "out", "--draw"], "--draw"),
        (["doctor", *SMALL, "--no-ranks", "--backend", "torch", "--draw", "out"], "--draw"),
        (["bench", *SMALL, "--out", "out"], "bench"),
    ],
    ids=["train", "eval", "predict", "doctor", "bench"],
)
def test_a_command_that_would_draw_names_the_extra(tmp_path, words, user):
    torch.save({"weight": torch.ones(1)}, tmp_path / "weights.pth")
    in_range = torch.rand(300, 4) + torch.tensor([8, 0, -1, 0])
    in_range.numpy().tofile(tmp_path / "scan.bin")
    done = quick(*words, cwd=tmp_path, prepare=hide_matplotlib, ok=False)
    one_message(done, f"{user} draws with matplotlib", "pip install 'zerotrain[plot]'")
    assert not list(tmp_path.glob("out/**/*.*"))


def test_a_users_own_method_may_draw_with_anything(monkeypatch):
    class Metric:
        def draw(self, predictions, batch, folder): ...

    monkeypatch.setitem(sys.modules, "matplotlib", None)
    check_drawing(Metric(), "draw", "--draw")


def test_no_built_in_needs_it_to_be_imported():
    modules = sorted({path.partition(":")[0] for path in BUILTINS.values() if "integrations" not in path})
    run(sys.executable, "-c", f"import sys; sys.modules['matplotlib'] = None; import {', '.join(modules)}")
