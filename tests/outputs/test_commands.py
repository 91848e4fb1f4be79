"""No command destroys a file: each goes through `zerotrain.outputs`."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.project import Project, one_message, toy
from tests.toy import MeanError, Net, Points
from zerotrain.checkpoint.sources import FileSource

SPARSE = {"sparsity": dict(match=["first.weight"], density=0.5)}


class Noted(Net):
    def __init__(self):
        super().__init__()
        Path("built").touch()


class Labelled(Points):
    """Like most data sets of users, it opens no file until it is asked for a sample."""

    def __init__(self, root):
        super().__init__(len(list(Path(root).glob("labels/*.txt"))))

    def draw_batch(self, _batch, folder):
        (folder / "0.txt").write_text("drawn")


class ByIndex(MeanError):
    def process(self, _predictions, batch):
        return batch["index"].tolist()

    def write(self, records, folder):
        for index in records:
            (folder / f"{index}.txt").write_text("found")
            if os.environ.get("KILL"):
                os.kill(os.getpid(), signal.SIGKILL)

    def draw(self, _predictions, batch, folder):
        for index in batch["index"].tolist():
            (folder / f"{index}.png").write_text("drawn")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("runs"))
    project.train("--steps", 1)
    project.configure(SPARSE)
    project.train("--steps", 1, into="sparse")
    return project.folder


@pytest.fixture
def trained(runs, project, monkeypatch):
    shutil.copytree(runs, project.folder, dirs_exist_ok=True)
    monkeypatch.chdir(project.folder)
    Path("data/labels").mkdir(parents=True)
    for index in range(3):
        Path(f"data/labels/{index}.txt").write_text("truth")
    data = dict(type=f"{__name__}:Labelled", root="data")
    metric = dict(type=f"{__name__}:ByIndex")
    project.configure(
        {"model": dict(type=f"{__name__}:Noted"), "data.train": data, "data.val": data, "evaluation.metric": metric}
        | {"data.batch_size": 2}
    )
    return project


def refused(project, words, *message):
    """With status 2, before the model is built, and with no file changed."""

    def everything():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    Path("built").unlink(missing_ok=True)
    before = everything()
    done = project.zerotrain(*words.split(), ok=False)
    one_message(done, *message)
    assert done.returncode == 2 and everything() == before


def test_labels_are_safe_from_every_command(trained):
    Path("linked").symlink_to("data/labels")
    for words in [
        "eval toy.json run --results data/labels --nproc 2",
        "eval toy.json run --results new --draw linked",
        "predict toy.json run val --out linked",
        "doctor toy.json --no-ranks --backend torch --draw data/labels",
    ]:
        refused(trained, f"{words} --overwrite", "0.txt is among this command's inputs")


def test_an_evaluation_can_be_repeated_even_after_a_kill(trained):
    words = "eval toy.json run --results out --draw out"
    trained.zerotrain(*words.split(), "--nproc", 2)
    trained.zerotrain(*words.split(), env={"KILL": "1"}, ok=False)
    Path("data/labels/2.txt").unlink()
    trained.zerotrain(*words.split())
    assert sorted(path.name for path in Path("out").glob("*") if path.name != ".zerotrain") == [
        *("0.png", "0.txt", "1.png", "1.txt")
    ]
    refused(trained, "predict toy.json run val --out out", "out/0.txt holds results of eval", "--overwrite")
    Path("out/1.txt").write_text("corrected")
    refused(trained, words, "out/1.txt has been changed", "--overwrite")
    trained.zerotrain(*words.split(), "--overwrite")
    assert Path("out/1.txt").read_text() == "found"


def test_the_configs_base_and_the_weights_are_inputs(trained):
    trained.configure({"data.val": toy("Points")})
    Path("toy.json").rename("bench.json")
    Path("toy.json").write_text(json.dumps({"_base_": "bench.json"}))
    refused(trained, "bench toy.json --out . --overwrite", "bench.json is among this command's inputs")
    torch.save(load_file("run/model.safetensors"), "predictions.pt")
    refused(trained, "predict toy.json predictions.pt val --out . --overwrite", "predictions.pt is among")


def test_an_export_replaces_only_one_of_the_same_run(trained):
    torch.save({"mine": torch.ones(1)}, "m.pth")
    refused(trained, "export run m.pth", "m.pth is not known as zerotrain's", "--overwrite")
    trained.zerotrain("export", "run", "m.pth", "--overwrite")
    assert "in place of" in trained.zerotrain("export", trained.checkpoint(1), "m.pth").stdout
    refused(trained, "export sparse m.pth", "m.pth holds exported weights", "--overwrite")
    refused(trained, "export run sparse/model.safetensors --overwrite", "belongs to the run")
    refused(trained, "export run run/checkpoints/step_00000001/weights-00000.safetensors --overwrite", "checkpoint")


def test_masks_stay_with_their_export(trained):
    def is_masked(name):
        return FileSource(Path(name)).has("first.weight", "mask")

    trained.zerotrain("export", "sparse", "m.safetensors")
    trained.zerotrain("export", "run", "m.pth")
    trained.zerotrain("export", "sparse", "m.pt")
    assert [is_masked(name) for name in ("m.safetensors", "m.pth", "m.pt")] == [True, False, True]
    torch.save({"first.weight": torch.ones(9, 5)}, "theirs.pth")
    refused(trained, "export sparse theirs.safetensors --overwrite", "theirs.pth would be loaded with these masks")
    Path("m.pt").unlink()
    trained.zerotrain("export", "run", "m.safetensors", "--overwrite")
    assert not Path("m.masks.safetensors").exists()
