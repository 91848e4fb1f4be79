import json

import pytest

from tests.launch import REPO
from tests.quick import quick
from zerotrain.engines.engine import Engine
from zerotrain.engines.torch.ddp import DDP


def double_one_gradient():
    gradients = DDP.gradients

    def doubled(self):
        found = gradients(self)
        found["middle.bias"].mul_(2)
        return found

    DDP.gradients = doubled


def forget_to_clip():
    step = Engine.step
    Engine.step = lambda self, lr, **_: step(self, lr)


def verify(project, *flags, **settings):
    return json.loads(project.zerotrain("verify", "toy.json", "--json", *flags, **settings).stdout)


@pytest.mark.parametrize("sync_bn", [False, True])
def test_dropout_and_batchnorm_raise_no_false_alarm(project, sync_bn):
    project.configure({"model.noisy": True, "engine.sync_bn": sync_bn, "engine.accumulate": 2, "data.batch_size": 12})
    report = verify(project, "--zero", 3)
    assert [(row["backend"], row["result"]) for row in report["results"]] == [
        (backend, "same") for backend in ("deepspeed", "colossalai", "torch")
    ]
    assert report["results"][0]["never_get_a_gradient"] == ["spare.weight", "spare.bias"]


def test_a_doubled_gradient_is_caught_and_named(project):
    report = verify(project, "--backend", "torch", "--zero", 0, prepare=double_one_gradient, ok=False)
    assert "at step 1, the gradient of middle.bias" in report["results"][0]["first_departure"]


def test_a_wrong_update_is_caught(project):
    project.configure({"optimizer.type": "sgd", "train.clip_norm": 0.01})
    done = project.zerotrain("verify", "toy.json", "--backend", "torch", "--zero", 1, prepare=forget_to_clip, ok=False)
    assert "DIFFERS" in done.stdout and "at step 1, first.weight differs" in done.stdout


SMALL = ["--steps", 2, "--batch-size", 2]
RECIPES = ["3dssd", "pointpillars", "lsk3dnet", "e2ec", "motion", "gpt"]


@pytest.mark.ci
@pytest.mark.parametrize("recipe", [pytest.param(r, marks=() if r == "gpt" else pytest.mark.slow) for r in RECIPES])
def test_each_recipe_passes_on_all_three_backends(recipe):
    report = json.loads(quick("verify", f"{recipe}/synthetic", "--zero", "2,3", "--json", *SMALL, cwd=REPO).stdout)
    assert [row["result"] for row in report["results"]] == ["same"] * 6
