from fractions import Fraction

import pytest
import torch
from torch.optim import lr_scheduler as S

from zerotrain.config.schema import ScheduleConfig
from zerotrain.training.job.schedules import Schedule

STEPS, LR, WARMUP = 40, 0.1, 6
ONE_CYCLE = dict(pct_start=0.4, div_factor=10, final_div_factor=100, base_momentum=0.8, max_momentum=0.96)
CASES = {
    "constant": ({}, lambda o, _: S.ConstantLR(o, 1.0)),
    "step": (dict(step_size=7, gamma=0.5), lambda o, _: S.StepLR(o, 7, 0.5)),
    "multistep": (dict(milestones=[3, 20]), lambda o, _: S.MultiStepLR(o, [3, 20])),
    "cosine": (dict(min_lr=0.003), lambda o, steps: S.CosineAnnealingLR(o, steps, 0.003)),
    "linear": (dict(min_lr=0.02), lambda o, steps: S.LinearLR(o, 1.0, 0.2, steps)),
    "onecycle": (ONE_CYCLE, lambda o, steps: S.OneCycleLR(o, LR, steps, **ONE_CYCLE)),
}


def follow(make, steps=STEPS):
    optimizer = torch.optim.Adam([torch.zeros(1)], LR)
    scheduler, rates, betas = make(optimizer, steps), [], []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        betas.append(optimizer.param_groups[0]["betas"][0])
        optimizer.step()
        scheduler.step()
    return rates, betas


def ours(kind, steps_per_epoch=Fraction(10), **settings):
    return Schedule(ScheduleConfig(kind, **CASES[kind][0] | settings), LR, STEPS, steps_per_epoch)


@pytest.mark.parametrize("kind", CASES)
def test_rate_and_momentum_equal_torchs(kind):
    rates, betas = follow(CASES[kind][1])
    assert [ours(kind).lr(i) for i in range(STEPS)] == pytest.approx(rates)
    assert [ours(kind).momentum(i) or 0.9 for i in range(STEPS)] == pytest.approx(betas)


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.parametrize("start", [None, 0.01])
def test_warmup_is_torchs_linear_factor(kind, start):
    factors, _ = follow(lambda o, _: S.LinearLR(o, start or 1 / (WARMUP + 1), total_iters=WARMUP))
    # These two begin where the warm-up ends. The others run underneath it.
    wait = WARMUP if kind in ("cosine", "linear") else 0
    rates = [LR] * wait + follow(CASES[kind][1], STEPS - wait)[0]
    schedule = ours(kind, warmup=WARMUP, warmup_start=start)
    assert [schedule.lr(i) for i in range(STEPS)] == pytest.approx(
        [r * f / LR for r, f in zip(rates, factors, strict=True)]
    )


def test_epochs_need_not_be_whole_steps():
    schedule = ours("multistep", Fraction(5, 2), unit="epochs", milestones=[1, 2])
    assert [schedule.lr(i) for i in range(6)] == pytest.approx([0.1, 0.1, 0.1, 0.01, 0.01, 0.001])


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        (dict(warmup=0.1), 4),
        (dict(warmup_ratio=0.1), 4),
        (dict(warmup_ratio=0.01), 1),
        (dict(warmup_ratio=0.25, unit="epochs"), 10),
        (dict(warmup=0.5, unit="epochs"), 5),
        (dict(warmup=1), 1),
    ],
)
def test_a_warmup_may_be_a_share_of_the_run_or_of_an_epoch(settings, steps):
    rates = [ours("cosine", **settings).lr(i) for i in range(STEPS)]
    assert rates.index(LR) == steps
    assert rates == [ours("cosine", warmup=steps).lr(i) for i in range(STEPS)]
