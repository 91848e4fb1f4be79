"""The schedules that one of torch's scheduler classes computes."""

import json
import math
import random
from fractions import Fraction

import pytest
import torch
from torch.optim import lr_scheduler as S

from tests.project import BASE, one_message, toy
from zerotrain.checkpoint.hook_state import join_tensors, split_tensors
from zerotrain.config.checking import check_section
from zerotrain.config.read.resolving import check_config, override
from zerotrain.config.schema import BestMetric, ScheduleConfig
from zerotrain.errors import InputError
from zerotrain.training.job.schedules import Schedule

STEPS, LR = 40, 0.1


class Shrinking(S.LRScheduler):
    """A user's own class. Its draws cannot be repeated, so only its saved state lets it go on."""

    def __init__(self, opt, warmup=0):
        self.warmup, self.size = warmup, random.uniform(0.5, 0.9)
        super().__init__(opt)

    def get_lr(self):
        return [rate * self.size ** max(0, self.last_epoch - self.warmup) for rate in self.base_lrs]


class Decaying(S.ConstantLR):
    def get_lr(self):
        self.optimizer.param_groups[0]["weight_decay"] = 0.01 * self.last_epoch
        return super().get_lr()


def named(name, **arguments):
    return dict(type=f"torch.optim.lr_scheduler:{name}", **arguments)


def fading(step):
    return 1 / (1 + step)


RATES = [0.02, LR]
CLASSES = {
    "ConstantLR": dict(factor=0.5, total_iters=25),
    "CosineAnnealingLR": dict(T_max=30, eta_min=0.004),
    "CosineAnnealingWarmRestarts": dict(T_0=5, T_mult=2),
    "CyclicLR": dict(base_lr=0.001, max_lr=[0.01, 0.2], step_size_up=4, mode="triangular2"),
    "ExponentialLR": dict(gamma=0.9),
    "LambdaLR": dict(lr_lambda=[fading, lambda step: 0.95**step]),
    "LinearLR": dict(start_factor=0.1, total_iters=30),
    "MultiplicativeLR": dict(lr_lambda=lambda step: 1 - 0.001 * step),
    "MultiStepLR": dict(milestones=[3, 25]),
    "OneCycleLR": dict(max_lr=RATES, total_steps=STEPS, three_phase=True, anneal_strategy="linear"),
    "PolynomialLR": dict(total_iters=35, power=2),
    "StepLR": dict(step_size=7),
    "ChainedScheduler": dict(schedulers=[named("ExponentialLR", gamma=0.9), named("StepLR", step_size=9)]),
    "SequentialLR": dict(
        schedulers=[named("LinearLR", total_iters=5), named("CosineAnnealingLR", T_max=35)], milestones=[5]
    ),
}


def in_torch(optimizer, type, **arguments):
    if "schedulers" in arguments:
        arguments["schedulers"] = [in_torch(optimizer, **part) for part in arguments["schedulers"]]
    return getattr(S, type.partition(":")[2])(optimizer=optimizer, **arguments)


def two_groups():
    return torch.optim.SGD([dict(params=[torch.zeros(1)], lr=rate) for rate in RATES], momentum=0.9)


def configured(values, best=None):
    return Schedule(check_section(ScheduleConfig, values, "schedule"), LR, STEPS, Fraction(5, 2), RATES, best)


def resumed(schedule, values):
    """As a checkpoint stores it."""
    tensors, new = {}, configured(values)
    stored = json.dumps(split_tensors(schedule.scheduler.state_dict(), tensors, "schedule"))
    new.scheduler.load_state_dict(join_tensors(json.loads(stored), tensors))
    return new


def test_no_class_of_torchs_is_left_out():
    assert set(S.__all__) == {*CLASSES, "LRScheduler", "ReduceLROnPlateau"}


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_of_torchs_gives_its_rates_to_each_group_across_resumes(name):
    values, optimizer = named(name, **CLASSES[name]), two_groups()
    scheduler, schedule = in_torch(optimizer, **values), configured(values)
    for step in range(STEPS):
        assert schedule.rates(step) == [group["lr"] for group in optimizer.param_groups]
        assert schedule.lr(step) == optimizer.param_groups[1]["lr"]
        assert (schedule.momentum(step) or 0.9) == optimizer.param_groups[0]["momentum"]
        schedule = resumed(schedule, values) if step % 9 == 2 else schedule
        optimizer.step()
        scheduler.step()


def test_a_class_steps_by_epochs_under_the_warmup():
    values = named("LambdaLR", lr_lambda=f"{__name__}:fading", unit="epochs", warmup=1, warmup_start=0.25)
    assert [configured(values).lr(i) / LR for i in range(6)] == pytest.approx([0.25, 0.5, 0.75, 1 / 2, 1 / 2, 1 / 3])


def test_a_users_class_has_its_own_warmup_and_its_saved_state():
    values = dict(type=f"{__name__}:Shrinking", warmup=2)
    schedule = configured(values)
    assert schedule.rates(0) == schedule.rates(2) == RATES != schedule.rates(3)
    assert resumed(schedule, values).rates(9) == schedule.rates(9)


def test_new_arguments_apply_after_a_resume():
    schedule, longer = configured(named("CosineAnnealingLR", T_max=10)), named("CosineAnnealingLR", T_max=40)
    schedule.rates(8)
    assert resumed(schedule, longer).rates(9) == configured(longer).rates(9) != schedule.rates(9)


@pytest.mark.parametrize("kind", ["plateau", "torch.optim.lr_scheduler:ReduceLROnPlateau"])
@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_plateau_is_torchs(kind, mode):
    settings = dict(mode=mode, factor=0.5, patience=1, cooldown=1, threshold=0.05, threshold_mode="abs", min_lr=0.004)
    values, optimizer = dict(type=kind, key="score", **settings), two_groups()
    scheduler, schedule = S.ReduceLROnPlateau(optimizer, **settings), configured(values)
    for step in range(STEPS):
        score = math.nan if step == 4 else math.sin(step / 3)
        scheduler.step(score)
        schedule = resumed(schedule, values)
        schedule.scheduler.follow({"score": score})
        assert schedule.rates(step) == scheduler.get_last_lr()
    assert schedule.rates(STEPS) == [0.004, 0.004]


def test_a_plateau_follows_the_best_checkpoints_score_unless_told():
    schedule = configured(dict(type="plateau", patience=0), BestMetric("accuracy", "max"))
    for accuracy in (1, 2, 3, 3):
        schedule.scheduler.follow({"accuracy": accuracy})
    assert schedule.lr(0) == pytest.approx(LR / 10)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (named("StepLR"), "needs schedule.step_size"),
        (named("StepLR", step_size=2, gama=0.5), "Unknown key schedule.gama. Did you mean gamma"),
        (named("StepRL"), "Did you mean StepLR"),
        (named("LinearLR", start_factor=2), "LinearLR refuses its arguments"),
        (named("OneCycleLR", max_lr=0.1, total_steps=STEPS - 1), "39 steps long, and this run steps it 40 times"),
        (named("ChainedScheduler", schedulers=["cosine"]), r"schedule.schedulers\[0\] must be a dict"),
        (dict(type="torch.optim:SGD"), "not a subclass of torch.optim.lr_scheduler.LRScheduler"),
        (S.StepLR(two_groups(), 1), 'Name its class and arguments: .*type="torch.optim.lr_scheduler:StepLR"'),
    ],
)
def test_what_cannot_be_right_is_refused_at_the_start(values, message):
    with pytest.raises(InputError, match=message):
        configured(values)


def test_a_class_may_not_set_what_would_never_reach_the_optimizer():
    with pytest.raises(InputError, match="Decaying sets weight_decay"):
        configured(dict(type=f"{__name__}:Decaying")).rates(0)


def test_a_class_takes_its_arguments_with_it_when_the_type_changes():
    values = override(BASE, {"schedule": named("CosineAnnealingLR", T_max=5, warmup=2)})
    assert check_config(override(values, {"schedule.type": "linear"})).schedule == ScheduleConfig("linear", warmup=2)
    other = override(values, {"schedule.type": named("StepLR")["type"], "schedule.step_size": 3})
    assert check_config(other).schedule.arguments == {"step_size": 3}


PLATEAU = {
    "schedule": dict(type="plateau", key="error", factor=0.5, patience=1, threshold=0.9),
    "data.val": toy("Points", count=7),
    "evaluation": dict(metric=toy("MeanError"), every_steps=2),
}


@pytest.mark.parametrize("stop", [5, 6])
def test_a_run_resumes_its_plateau(project, stop):
    project.configure(PLATEAU)
    project.train("--steps", stop)
    project.train("--steps", 12, "--resume", "--nproc", 2)
    # No evaluation gains 90%, so the third and the fifth bring a drop. One at step 5 would not be due.
    assert [record["lr"] for record in project.records()] == [0.01] * 6 + [0.005] * 4 + [0.0025] * 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (PLATEAU | {"evaluation.every_steps": None}, "follows a score"),
        (PLATEAU | {"schedule.key": "eror"}, "Did you mean error"),
        ({"optimizer.type": "torch.optim:Adafactor", "schedule.type": "onecycle"}, "Adafactor has no momentum"),
    ],
)
def test_a_schedule_that_lacks_its_score_or_a_momentum_fails_at_once(project, change, words):
    project.configure(change)
    one_message(project.train(ok=False), words)
    assert not project.saved()
