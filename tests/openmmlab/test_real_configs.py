"""OpenMMLab's own configs, made small in configs/, give the losses, weights and scores that mmengine's Runner gives."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import launch
from tests.integrations.conftest import QUIET
from tests.integrations.runner import train_all
from tests.integrations.test_mmengine_runs import assert_same_evaluations, assert_same_weights
from tests.openmmlab import generated
from tests.sampling import in_ci
from zerotrain.engine.backends import support

pytestmark = pytest.mark.slow

CONFIGS = Path(__file__).parent / "configs"
NAMES = ["pointpillars", "mask_rcnn", "rtmdet", "yolox", "pspnet"]
PACKAGES = [f"{package}.{part}" for package in ("mmdet3d", "mmdet", "mmseg") for part in ("models", "engine")]


@pytest.fixture(scope="module")
def folder(python, tmp_path_factory):
    """It has the data, and the Runner's runs."""
    folder = tmp_path_factory.mktemp("openmmlab")
    generated.write(folder / "data")
    lines = [[str(CONFIGS / f"{name}.py"), str(folder / name), {}] for name in NAMES]
    launch.run(python, "-m", "tests.openmmlab.oracle", json.dumps(lines), cwd=folder)
    return folder


@pytest.fixture(scope="module", params=[in_ci("deepspeed"), "colossalai", "torch"])
def backend(request, python, folder):
    words = ["--backend", request.param, "--zero", 3, *QUIET]
    jobs = {f"{name}_{request.param}": [CONFIGS / f"{name}.py", *words] for name in NAMES}
    # Within twelve steps, this barely trained model turns the last digit of another Adam kernel into another loss.
    jobs[f"rtmdet_{request.param}"].append("optimizer.type=torch.optim:AdamW")
    assert "not honour" not in train_all(folder, 1, jobs, python, PACKAGES).stderr
    return request.param


@pytest.mark.parametrize("name", NAMES)
def test_one_rank_matches_the_runner(folder, backend, name):
    ours, theirs = folder / f"{name}_{backend}", folder / name
    losses = json.loads((theirs / "notes.json").read_text())["losses"]
    assert [record["loss"] for record in launch.records(ours)] == pytest.approx(losses, rel=1e-3)
    assert_same_weights(ours, theirs, 1e-4)
    assert_same_evaluations(ours, theirs, 1e-3)
    first, last = load_file(theirs / "first.safetensors"), load_file(theirs / "model.safetensors")
    assert max((last[key] - first[key]).abs().max() for key in last if key.endswith(("weight", "bias"))) > 2e-3


@pytest.mark.ci
def test_a_resume_is_exact_unless_a_part_remembers_something(python, folder):
    """The manual names those parts. Without ObjectSample, filter_empty_gt replaces the frames that have no object."""
    words = ["--backend", "torch", "--zero", 0, *QUIET, "checkpoint.every_steps=4", "checkpoint.keep=9"]
    names, jobs = [*NAMES, "unpasted"], {}
    for name in names:
        saved = folder / f"{name}_whole/checkpoints/step_00000004"
        jobs[f"{name}_whole"] = [CONFIGS / f"{name}.py", *words]
        jobs[f"{name}_resumed"] = [CONFIGS / f"{name}.py", "--resume", saved, *words]
    train_all(folder, 1, jobs, python, PACKAGES)

    def is_exact(name):
        whole, resumed = (load_file(folder / f"{name}_{how}/model.safetensors") for how in ("whole", "resumed"))
        return all(torch.equal(whole[key], resumed[key]) for key in whole)

    assert set(filter(is_exact, names)) == {"mask_rcnn", "pspnet", "unpasted"}


@pytest.mark.ci
def test_two_ranks_train_and_evaluate(python, folder):
    """Each rank's BatchNorm, loss normaliser and random numbers are its own, so no Runner on one rank can match."""
    backends = dict(zip(NAMES, [*support.BACKENDS] * 2, strict=False))
    jobs = {f"{name}_two": [CONFIGS / f"{name}.py", "--backend", backends[name], "--zero", 3, *QUIET] for name in NAMES}
    train_all(folder, 2, jobs, python, PACKAGES)
    for name in NAMES:
        weights = load_file(folder / f"{name}_two" / "model.safetensors")
        assert weights.keys() == load_file(folder / name / "model.safetensors").keys()
        assert all(torch.isfinite(tensor).all() for tensor in weights.values())
        assert launch.records(folder / f"{name}_two", "val")
