import contextlib
import json
from dataclasses import replace

import pytest

from tests.contract.cases import COSINE, MUON, NADAM, ROW_WISE
from tests.launch import REPO
from tests.quick import quick
from zerotrain.engine import engine as engine_module
from zerotrain.engine.backends.torch.adapters import DDP
from zerotrain.engine.engine import Engine
from zerotrain.training.job import job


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


def forget_autocast():
    engine_module.autocast = contextlib.nullcontext


def never_thaw():
    """What is frozen at the start stays so."""
    forward = Engine.forward
    frozen = []

    def keeping_frozen(self, *arguments, **settings):
        if not self.updates:
            frozen.extend(p for p in self.model.parameters() if not p.requires_grad)
        for parameter in frozen:
            parameter.requires_grad_(False)
        return forward(self, *arguments, **settings)

    Engine.forward = keeping_frozen


def decay_the_idle():
    build = job.build_engine
    job.build_engine = lambda config, *_: build(replace(config, optimizer=replace(config.optimizer, idle="zero")))


class Thaw:
    """After the first step it thaws one layer and freezes another, and changes what the model computes."""

    def after_step(self, run, result):
        model = run.engine.model
        model.frozen.requires_grad_(True)
        model.first.requires_grad_(False)
        model.noise[1].p = 0.5
        model.noise[0].eval()


STAGED = {
    "model": dict(type="tests.contract.updates:Staged", epochs=[1, 2], frozen=True),
    "data": dict(train=dict(type="tests.contract.models:Samples", count=6), batch_size=6),
}
THAWS = {
    "set_epoch": (STAGED, "backbone.0.0.weight"),
    "hook": ({"model.noisy": True, "hooks": [dict(type="tests.verify.test_verify:Thaw")]}, "frozen.weight"),
}
ONE = ["--backend", "torch", "--zero", 0]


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


def test_bf16_is_compared_with_plain_autocast(project):
    project.configure({"model.noisy": True, "engine.precision": "bf16", "engine.keep_fp32": ["first"]})
    report = verify(project, "--backend", "deepspeed", "--zero", 3, "--tolerance", 1e-5)
    assert (report["precision"], report["passed"]) == ("bf16", True)
    assert verify(project, *ONE, "--tolerance", 1e-5, prepare=forget_autocast, ok=False)["results"][0]["loss"] > 1e-4


def test_a_wrong_update_is_caught(project):
    project.configure({"optimizer.type": "sgd", "train.clip_norm": 0.01})
    done = project.zerotrain("verify", "toy.json", "--backend", "torch", "--zero", 1, prepare=forget_to_clip, ok=False)
    assert "DIFFERS" in done.stdout and "at step 1, first.weight differs" in done.stdout


@pytest.mark.parametrize("way", THAWS)
def test_a_thawed_layer_must_train(project, way):
    changes, thawed = THAWS[way]
    project.configure(changes)
    assert verify(project, "--backend", "torch", "--zero", 3)["results"][0]["always_frozen"] == []
    (row,) = verify(project, *ONE, prepare=never_thaw, ok=False)["results"]
    assert row["result"] == "DIFFERS" and f"at step 2, the gradient of {thawed}" in row["first_departure"]


def test_an_idle_layer_must_be_left_alone(project):
    project.configure({"optimizer.weight_decay": 0.1})
    done = project.zerotrain("verify", "toy.json", *ONE, prepare=decay_the_idle, ok=False)
    assert "at step 1, spare.weight differs" in done.stdout
    assert "frozen in every step: frozen.weight, frozen.bias." in done.stdout


@pytest.mark.parametrize(
    ("schedule", "for_biases"), [(dict(type="onecycle"), dict(type="sgd", momentum=0.5)), (COSINE, ROW_WISE)]
)
def test_any_optimizers_in_groups_raise_no_false_alarm(project, schedule, for_biases):
    groups = [MUON | dict(match=["again.weight"]), dict(match=["*.bias"], optimizer=for_biases, weight_decay=0.0)]
    project.configure({"optimizer": NADAM | dict(groups=groups, idle="zero"), "schedule": schedule, "train.steps": 9})
    assert verify(project, "--backend", "torch", "--zero", 2)["results"][0]["result"] == "same"


SMALL = ["--steps", 2, "--batch-size", 2]
RECIPES = [
    "gpt",
    *(pytest.param(recipe, marks=[pytest.mark.slow, pytest.mark.ci]) for recipe in ("3dssd", "motion")),
    *(pytest.param(recipe, marks=pytest.mark.slow) for recipe in ("pointpillars", "lsk3dnet", "e2ec")),
]


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_passes_on_all_three_backends(recipe):
    words = [*SMALL, "--cfg-options", "model.dml_start_epoch=0"] if recipe == "e2ec" else SMALL
    report = json.loads(quick("verify", f"{recipe}/synthetic", "--zero", "2,3", "--json", *words, cwd=REPO).stdout)
    assert [row["result"] for row in report["results"]] == ["same"] * 6
