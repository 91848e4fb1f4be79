"""The moving average in a run, against a plain loop that keeps its own."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.project import Project, assert_same_weights, toy
from tests.toy import Net, Points
from zerotrain.checkpoint import store
from zerotrain.checkpoint.snapshot import WEIGHT

DECAY, RATE, STEPS, COUNT = 0.6, 0.3, 6, 6


class Still(Points):
    def __getitem__(self, i):
        return {"x": self.x[i], "y": self.x[i].sum().sin(), "index": i}


def plain_loop(model):
    """By step, the weights and their average, each with its error. Every batch is the whole data set."""
    batch = torch.utils.data.default_collate([Still(COUNT)[i] for i in range(COUNT)])
    average, optimizer, steps = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=RATE), {}
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        model(batch)["loss_fit"].backward()
        optimizer.step()
        with torch.no_grad():
            for kept, weight in zip(average.parameters(), model.parameters(), strict=True):
                kept.copy_(DECAY * kept + (1 - DECAY) * weight)
            steps[step] = {
                key: (copy.deepcopy(net.state_dict()), (net.predict(batch) - batch["y"]).abs().mean().item())
                for key, net in [("error", model), ("ema/error", average)]
            }
    return steps


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("average"))
    torch.manual_seed(5)
    model, data = Net(), dict(type=f"{__name__}:Still", count=COUNT)
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, project.folder / "in.safetensors")
    settings = {"data.train": data, "data.val": data, "evaluation": dict(metric=toy("MeanError"), every_steps=1)}
    settings |= {"optimizer": dict(type="sgd", lr=RATE, weight_decay=0), "train.clip_norm": None, "ema.decay": DECAY}
    # The worst score counts as the best, so that it is not the last.
    settings |= {"checkpoint": dict(keep=1, best=dict(key="ema/error", mode="max")), "train.steps": STEPS}
    project.configure(settings)
    project.train("--finetune", "in.safetensors", "--nproc", 2, "--zero", 3)
    return project, plain_loop(model)


def test_a_run_scores_and_exports_both(trained):
    project, plain = trained
    for key, file in [("error", "model.safetensors"), ("ema/error", "model_ema.safetensors")]:
        scores = [record[key] for record in project.records(split="val")]
        assert scores == pytest.approx([of_step[key][1] for of_step in plain.values()], abs=1e-5)
        assert_same_weights(load_file(project.run / file), plain[STEPS][key][0], 1e-5)


def test_export_takes_the_average_and_the_best(trained):
    project, plain = trained
    best = max(plain, key=lambda step: plain[step]["ema/error"][1])
    assert project.info()["best_step"] == best < STEPS
    cases = [(["--ema"], STEPS, "ema/error"), (["--best"], best, "error"), (["--best", "--ema"], best, "ema/error")]
    for flags, step, key in cases:
        assert f"of step {step} " in project.zerotrain("export", "run", "out.pth", *flags).stdout
        assert_same_weights(torch.load(project.folder / "out.pth"), plain[step][key][0], 1e-5)


@pytest.mark.parametrize("flags", [[], ["--ema", "--best", "--nproc", 2]])
def test_eval_scores_the_chosen_weights_alone(trained, flags):
    project, plain = trained
    step, key = (project.info()["best_step"], "ema/error") if flags else (STEPS, "error")
    scores = json.loads(project.zerotrain("eval", "toy.json", "run", "--json", *flags).stdout)
    assert scores["error"] == pytest.approx(plain[step][key][1], abs=1e-5) and "ema/error" not in scores


def test_a_resume_may_begin_an_average_and_a_slow_one_moves_in_bf16(project):
    project.train("--steps", 1)
    start, half = project.weights()["head.weight"], ["--precision", "bf16", "--nproc", 2, "--zero", 2]
    project.train("--resume", "--steps", 2, *half, "--cfg-options", "engine.half_weights=True", "ema.decay=0.9999")
    moved = load_file(project.run / "model_ema.safetensors")["head.weight"] - start
    expected = 1e-4 * (project.weights()["head.weight"] - start)
    assert expected.abs().max() > 5e-7
    torch.testing.assert_close(moved, expected, atol=6e-8, rtol=0)


def test_a_folder_of_exported_files_gives_the_average(trained, tmp_path):
    project, plain = trained
    folder = shutil.copytree(project.run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    found = store.open_weights(folder, ema=True).read("head.bias", WEIGHT, 0, 1)
    assert_same_weights({"": found}, {"": plain[STEPS]["ema/error"][0]["head.bias"]}, 1e-5)


def test_a_run_that_goes_on_without_an_average_leaves_no_stale_one(trained):
    project, _ = trained
    shutil.copytree(project.run, project.folder / "on")
    changes = ["--cfg-options", "ema=None", "checkpoint.best=None", "checkpoint.keep=1"]
    project.train("--resume", "--steps", STEPS + 1, *changes, into="on")
    assert [path.name for path in (project.folder / "on").glob("*.safetensors")] == ["model.safetensors"]
    kept = project.folder / "on" / "weights.aside1" / "model_ema.safetensors"
    assert kept.read_bytes() == (project.run / "model_ema.safetensors").read_bytes()
    source = store.open_weights(project.folder / "on" / "checkpoints" / f"step_{STEPS:08d}.aside1", ema=True)
    assert source.read("head.bias", WEIGHT, 0, 1) == load_file(kept)["head.bias"]
