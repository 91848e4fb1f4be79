"""`zerotrain predict`, `zerotrain.predict` and `zerotrain.evaluate` on a user's own model."""

import json
import os
import pty
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import launch
from tests.project import one_message, toy
from tests.toy import MeanError, Net, Points
from tests.training.my_writers import own


class Files:
    """Each file of a folder is a sample with no label."""

    def __init__(self, root, split="train"):
        self.files = sorted((Path(root) / split if split == "test" else Path(root)).glob("*.pt"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return {"x": torch.load(self.files[index]), "index": index, "name": self.files[index].stem}


class Table(MeanError):
    def process(self, predictions, batch):
        return list(zip(batch["name"], predictions.tolist(), strict=True))

    def write(self, records, folder):
        (folder / "table.json").write_text(json.dumps(records))


@pytest.fixture
def trained(project):
    best = {"checkpoint.best": dict(key="score"), "evaluation.every_steps": 2, "evaluation.trial": False}
    project.configure(
        {"data.val": toy("Points"), "evaluation.metric": toy("Scripted", scores=[2, 2, 1, 1]), "ema.decay": 0.5} | best
    )
    project.train()
    (project.folder / "inputs/test").mkdir(parents=True)
    for i, x in enumerate(Points(7).x):
        torch.save(x.clone(), project.folder / "inputs" / f"{i}.pt")
    torch.save(Points(7).x[3].clone(), project.folder / "inputs/test/only.pt")
    project.configure({"data.val": dict(type=f"{__name__}:Files", root="absent")})
    return project


def answers(path):
    model = Net()
    model.load_state_dict(load_file(path))
    return model.predict({"x": Points(7).x}).detach()


@pytest.mark.parametrize("engine", [["--nproc", 3, "--zero", 3], ["--nproc", 2, "--backend", "deepspeed", "--zero", 3]])
def test_each_sample_comes_once_and_in_order_from_the_chosen_weights(trained, engine):
    trained.zerotrain("export", trained.checkpoint(2), "chosen.safetensors", "--ema")
    done = trained.zerotrain("predict", "toy.json", "run", "inputs", "--out", "out", "--best", "--ema", *engine)
    found = torch.stack(torch.load(trained.folder / "out/predictions.pt"))
    torch.testing.assert_close(found, answers(trained.folder / "chosen.safetensors"))
    assert (found - answers(trained.run / "model.safetensors")).abs().max() > 1e-3
    assert "results for 7 samples to out/predictions.pt" in done.stdout


def test_the_metric_writes_and_draws_and_a_split_is_named_by_a_word(trained):
    val = {"data.val": dict(type=f"{__name__}:Files", root="absent")}
    trained.configure(val | {"evaluation.metric": dict(type=f"{__name__}:Table")})
    trained.zerotrain("predict", "toy.json", "run", "test", "--data-root", "inputs", "--out", "out", "--nproc", 2)
    expected = answers(trained.run / "model.safetensors")[3].item()
    assert json.loads((trained.folder / "out/table.json").read_text()) == [["only", pytest.approx(expected)]]
    trained.configure(val | {"evaluation.metric": own("Drawing")})
    trained.zerotrain("predict", "toy.json", "run", "inputs", "--out", "drawn", "--draw", "--nproc", 2)
    assert sorted(path.stem for path in trained.folder.glob("drawn/pictures/*.png")) == list("0123456")


def test_what_cannot_be_predicted_is_refused(trained):
    (trained.folder / "empty").mkdir()
    for words, message in [
        (["inptus", "--out", "out"], "inptus does not exist"),
        (["empty", "--out", "out"], "has no samples"),
        (["inputs", "--out", "toy.json"], "Cannot write to toy.json"),
        (["inputs", "--out", "out", "--draw"], "--draw needs an evaluation.metric"),
    ]:
        one_message(trained.zerotrain("predict", "toy.json", "run", *words, "--nproc", 2, ok=False), message)
    trained.configure({"data.val": dict(type="tests.data.mine:Rows")})
    one_message(trained.zerotrain("predict", "toy.json", "run", "inputs", "--out", "out", ok=False), "for_inputs")


def test_a_terminal_gets_a_bar(trained):
    ours, theirs = pty.openpty()
    os.system(f"stty cols 100 rows 30 -F {os.ttyname(theirs)}")
    words = ["predict", "toy.json", "run", "inputs", "--out", "out"]
    launch.run(sys.executable, "-m", "zerotrain", *words, cwd=trained.folder, stdout=theirs)
    assert "7/7" in os.read(ours, 2**16).decode(errors="replace")
    os.close(ours), os.close(theirs)


SCRIPT = """
import itertools, torch, zerotrain
from safetensors.torch import load_file
from tests import toy

for backend, zero in itertools.product(["torch", "deepspeed", "colossalai"], [1, 3]):
    data = dict(train=toy.Points(), val=toy.Points(7), batch_size=6, sampler=torch.utils.data.RandomSampler(range(30)))
    config = dict(model=toy.Net(), data=data, train=dict(steps=3, tensorboard=False))
    config |= dict(engine=dict(backend=backend, zero=zero, units=["*"]), evaluation=dict(metric=toy.MeanError()))
    result = zerotrain.train(config, work_dir=f"{backend}{zero}")
    scores = zerotrain.evaluate(config, result.work_dir)
    assert abs(scores["error"] - result.scores["error"]) < 1e-6 and scores["samples"] == 7, (backend, zero)
    plain, x = toy.Net(), toy.Points(5).x
    plain.load_state_dict(load_file(result.work_dir / "model.safetensors"))
    out = zerotrain.predict(config, result.work_dir, [{"x": row} for row in x], result.work_dir / "out")
    torch.testing.assert_close(torch.stack(torch.load(out / "predictions.pt")), plain.predict({"x": x}))
print("all agree")
"""


@pytest.mark.slow
@pytest.mark.ci
def test_from_python_the_very_model_that_was_trained_is_scored_and_predicts(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = launch.run("torchrun", "--master_port", launch.free_port(), "--nproc_per_node", 2, "script.py", cwd=tmp_path)
    assert done.stdout.count("all agree") == 2
