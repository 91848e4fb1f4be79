"""What would fail days later fails before the first step, and what would not is let through."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch

from tests import toy
from tests.faults import faulty
from tests.project import assert_same_weights, one_message
from zerotrain import Hook, InputError
from zerotrain.training.hooks import Hooks


class Picky(toy.MeanError):
    def __init__(self, fault):
        self.fault, self.calls = fault, 0

    def compute(self, records):
        self.calls += 1
        if self.fault == "always" or (self.fault == "few" and len(records) < 30):
            raise KeyError("too few, or a bug")
        if self.fault == "untrained":
            return {"precision": 1 / (len(records) < 30 and self.calls > 1)}
        more = {"list": {"by_class": [0.5, 0.7]}, "rare": {"rare": 1.0} if len(records) == 30 else {}}
        return super().compute(records) | more.get(self.fault, {}) | {"calls": self.calls}


class Keeper:
    def __init__(self, since):
        self.since, self.step = since, 0

    def after_step(self, run, result):
        self.step = run.step

    def state_dict(self):
        return {"seen": {1, 2} if self.step >= self.since else []}

    def load_state_dict(self, state):
        pass


class Complex(toy.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("phases", torch.zeros(2, dtype=torch.complex128))


def own(name, **arguments):
    return dict(type=f"{__name__}:{name}", **arguments)


def scored_by(fault, **more):
    return {"data.val": dict(type="tests.toy:Points"), "evaluation.metric": own("Picky", fault=fault)} | more


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (scored_by("list"), ['"by_class" must be one number']),
        (scored_by("always"), ["too few, or a bug", "evaluation.trial=False"]),
        (scored_by("none") | {"checkpoint.best.key": "eror"}, ["checkpoint.best.key", "Did you mean error?"]),
        ({"hooks": [own("Keeper", since=0)]}, ["hooks/Keeper.0/seen", "set"]),
        ({"model": own("Complex")}, ["phases", "complex128"]),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_it_fails_before_the_first_step(project, settings, words):
    project.configure(settings)
    error = project.train("--nproc", 2, ok=False).stderr
    assert all(word in error for word in words), error
    assert project.records() == [] and project.saved() == []


@pytest.mark.parametrize("settings", [scored_by("few"), scored_by("rare") | {"checkpoint.best.key": "rare"}], ids=str)
def test_a_metric_may_need_more_than_one_batch(project, settings):
    project.configure(settings)
    assert "warning" not in project.train().stdout
    assert project.records(split="val")[0]["calls"] == 1


def test_a_metric_that_an_untrained_model_may_upset_only_gets_a_warning(project):
    project.configure(scored_by("untrained"))
    done = project.train(ok=False)
    assert "trial evaluation of 30 samples failed" in done.stdout and project.saved() == [4]


def test_the_trial_changes_nothing(fragile):
    fragile.configure(faulty.config(backend="deepspeed", zero=3))
    fragile.train("--nproc", 2)
    fragile.train("--nproc", 2, "--cfg-options", "evaluation.trial=False", into="untried")
    assert_same_weights(fragile.weights(), fragile.weights("untried"))


@pytest.mark.parametrize(("since", "saved"), [(1, 1), (3, 4)])
def test_state_that_turns_unsavable_costs_only_that_hooks_state(project, since, saved):
    project.configure({"hooks": [own("Keeper", since=since)]})
    one_message(project.train(ok=False), "hooks/Keeper.0/seen", f"step_{saved:08d} stands")
    project.configure({"hooks": [own("Keeper", since=99)]})
    assert "no state for the hook Keeper" in project.train("--resume").stdout


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("after_steps", "after_step"),
        ("afterStep", "after_step"),
        ("on_after_step", "after_step"),
        ("after_eval", "after_evaluation"),
        ("before_training", "before_train"),
        ("load_state", "load_state_dict"),
        ("after_epoch", "after_step"),
    ],
)
def test_a_near_miss_of_an_event_is_an_error(name, meant):
    for hook in (type("Mine", (Hook,), {name: lambda *_: None})(), SimpleNamespace(**{name: lambda *_: None})):
        with pytest.raises(InputError, match=f"{name}, which would never be called. Did you mean {meant}"):
            Hooks([hook])


def test_helpers_are_no_near_misses():
    class Mine(torch.nn.Module):
        def after_step(self, run, result):
            self.after_epoch()

        def after_epoch(self): ...

        def summary(self): ...

    assert Hooks([Mine()]).listen_to("after_step")


@pytest.mark.slow
@pytest.mark.ci
def test_a_small_disk_is_refused_and_one_that_fills_up_loses_nothing_saved(project):
    project.configure({"model.width": 300, "checkpoint": dict(every_steps=1, keep=9), "train.steps": 6})
    project.train("--nproc", 2, into="unbroken")
    project.run.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=5m", "tmpfs", project.run]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small tmpfs")
    try:
        one_message(project.train("--nproc", 2, ok=False), "No space left", "checkpoint.keep")
        assert project.records() == []
        by_the_clock = ["--nproc", 2, "--resume", "--cfg-options", "checkpoint.every_steps=None"]
        done = project.train(*by_the_clock, "checkpoint.every_seconds=1e-6", ok=False)
        assert "may come to need" in done.stdout
        one_message(done, "No space left", "step_00000003 stands")
        subprocess.run(["mount", "-o", "remount,ro", project.run], check=True)
        one_message(project.train(*by_the_clock, ok=False), "Read-only file system")
        subprocess.run(["mount", "-o", "remount,rw,size=50m", project.run], check=True)
        project.train(*by_the_clock)
        assert [record["step"] for record in project.records()] == list(range(1, 7))
        assert_same_weights(project.weights(), project.weights("unbroken"))
    finally:
        subprocess.run(["umount", project.run], check=True)
