"""OpenMMLab's own configs, made small in configs/, give the losses, weights and scores that mmengine's Runner gives."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import launch
from tests.integrations.conftest import QUIET, at_stage_3
from tests.integrations.runner import train_all
from tests.integrations.test_mmengine_runs import assert_same_evaluations, assert_same_weights
from tests.openmmlab import generated
from tests.sampling import in_ci
from zerotrain.engine.backends import support

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

CONFIGS = Path(__file__).parent / "configs"
NAMES = ["pointpillars", "mask_rcnn", "rtmdet", "yolox", "pspnet"]
IN_CI = ("deepspeed", "pointpillars")
PACKAGES = [f"{package}.{part}" for package in ("mmdet3d", "mmdet", "mmseg") for part in ("models", "engine")]


def selected(request, fixture):
    """The cases of the selected tests that use this fixture, so that one launch serves them all."""
    items = [item for item in request.session.items if item.module is request.module]
    return [item.callspec.params for item in items if fixture in item.fixturenames]


def selected_names(request, fixture):
    return sorted({case["name"] for case in selected(request, fixture)})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openmmlab")
    generated.write(folder / "data")
    return folder


@pytest.fixture(scope="module")
def by_runner(request, python, folder):
    lines = [[str(CONFIGS / f"{name}.py"), str(folder / name), {}] for name in selected_names(request, "by_runner")]
    launch.run(python, "-m", "tests.openmmlab.oracle", json.dumps(lines), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def one_rank(request, python, folder):
    jobs = {}
    for case in selected(request, "one_rank"):
        words = [CONFIGS / f"{case['name']}.py", *at_stage_3(case["backend"])]
        if case["name"] == "rtmdet":
            # Within twelve steps, this barely trained model turns another Adam kernel's last digit into another loss.
            words.append("optimizer.type=torch.optim:AdamW")
        jobs[f"{case['name']}_{case['backend']}"] = words
    assert "not honour" not in train_all(folder, 1, jobs, python, PACKAGES).stderr
    return folder


@pytest.fixture(scope="module")
def resumed(request, python, folder):
    words = ["--backend", "torch", "--zero", 0, *QUIET, "checkpoint.every_steps=4", "checkpoint.keep=9"]
    jobs = {}
    for name in selected_names(request, "resumed"):
        saved = folder / f"{name}_whole/checkpoints/step_00000004"
        jobs[f"{name}_whole"] = [CONFIGS / f"{name}.py", *words]
        jobs[f"{name}_resumed"] = [CONFIGS / f"{name}.py", "--resume", saved, *words]
    train_all(folder, 1, jobs, python, PACKAGES)
    return folder


@pytest.fixture(scope="module")
def two_ranks(request, python, folder):
    backends = dict(zip(NAMES, itertools.cycle(support.BACKENDS)))
    names = selected_names(request, "two_ranks")
    jobs = {f"{name}_two": [CONFIGS / f"{name}.py", *at_stage_3(backends[name])] for name in names}
    train_all(folder, 2, jobs, python, PACKAGES)
    return folder


@pytest.mark.parametrize(
    ("backend", "name"),
    [in_ci(*case) if case == IN_CI else case for case in itertools.product(support.BACKENDS, NAMES)],
)
def test_one_rank_matches_the_runner(one_rank, by_runner, backend, name):
    ours = one_rank / f"{name}_{backend}"
    theirs = by_runner / name
    losses = json.loads((theirs / "notes.json").read_text())["losses"]
    assert [record["loss"] for record in launch.records(ours)] == pytest.approx(losses, rel=1e-3)
    assert_same_weights(ours, theirs, 1e-4)
    assert_same_evaluations(ours, theirs, 1e-3)
    first, last = load_file(theirs / "first.safetensors"), load_file(theirs / "model.safetensors")
    assert max((last[key] - first[key]).abs().max() for key in last if key.endswith(("weight", "bias"))) > 2e-3


@pytest.mark.parametrize("name", [*NAMES, in_ci("unpasted")])
def test_a_resume_is_exact_unless_a_part_remembers_something(resumed, name):
    """The manual names those parts. Without ObjectSample, filter_empty_gt replaces the frames that have no object."""
    whole, again = (load_file(resumed / f"{name}_{how}/model.safetensors") for how in ("whole", "resumed"))
    is_exact = all(torch.equal(whole[key], again[key]) for key in whole)
    assert is_exact == (name in {"mask_rcnn", "pspnet", "unpasted"})


@pytest.mark.parametrize("name", [in_ci(NAMES[0]), *NAMES[1:]])
def test_two_ranks_train_and_evaluate(two_ranks, by_runner, name):
    """Each rank's BatchNorm, loss normaliser and random numbers are its own, so no Runner on one rank can match."""
    weights = load_file(two_ranks / f"{name}_two" / "model.safetensors")
    assert weights.keys() == load_file(by_runner / name / "model.safetensors").keys()
    assert all(torch.isfinite(tensor).all() for tensor in weights.values())
    assert launch.records(two_ranks / f"{name}_two", "val")
