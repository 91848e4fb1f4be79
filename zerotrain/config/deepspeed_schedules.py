"""DeepSpeed's five schedulers, as functions of the number of updates. Their arguments and defaults are DeepSpeed's.

DeepSpeed steps a scheduler after each update, from a count of -1. So its warm-ups start one update late.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from zerotrain.config.checking import check_section
from zerotrain.config.hints import Count, Natural, NonNegative, Positive

# OneCycle sets Adam's second beta too, whatever the optimizer had.
ONE_CYCLE_BETA2 = 0.99


@dataclass(frozen=True, kw_only=True)
class Curve:
    """`base` is the rate that the optimizer was given."""

    def lr(self, updates: int, base: float) -> float:
        raise NotImplementedError

    def momentum(self, updates: int) -> float | None:
        return None


@dataclass(frozen=True, kw_only=True)
class LRRangeTest(Curve):
    lr_range_test_min_lr: NonNegative = 1e-3
    lr_range_test_step_size: Count = 2000
    lr_range_test_step_rate: float = 1.0
    lr_range_test_staircase: bool = False

    def lr(self, updates: int, base: float) -> float:
        intervals = updates / self.lr_range_test_step_size
        if self.lr_range_test_staircase:
            intervals = math.floor(intervals)
        return self.lr_range_test_min_lr * (1 + self.lr_range_test_step_rate * intervals)


@dataclass(frozen=True, kw_only=True)
class OneCycle(Curve):
    cycle_min_lr: NonNegative
    cycle_max_lr: NonNegative
    cycle_first_step_size: Positive = 2000
    cycle_second_step_size: NonNegative | None = None
    cycle_first_stair_count: Natural = 0
    cycle_second_stair_count: Natural | None = None
    decay_step_size: NonNegative = 0
    decay_lr_rate: float = 0.0
    cycle_momentum: bool = True
    cycle_min_mom: NonNegative = 0.8
    cycle_max_mom: NonNegative = 0.9
    decay_mom_rate: float = 0.0

    def lr(self, updates: int, base: float) -> float:
        height = self._height(updates)
        decayed = self.cycle_min_lr / (1 + self.decay_lr_rate * self._decay_intervals(updates))
        return decayed + height * (self.cycle_max_lr - self.cycle_min_lr)

    def momentum(self, updates: int) -> float | None:
        if not self.cycle_momentum:
            return None
        if updates == 0:
            return self.cycle_min_mom
        grown = self.cycle_max_mom * (1 + self.decay_mom_rate * self._decay_intervals(updates))
        return grown - self._height(updates) * (self.cycle_max_mom - self.cycle_min_mom)

    @property
    def _length(self) -> float:
        falling = self.cycle_second_step_size
        return self.cycle_first_step_size + (self.cycle_first_step_size if falling is None else falling)

    def _height(self, updates: int) -> float:
        """From 0 up to 1, and down again."""
        rising = self.cycle_first_step_size
        if updates >= self._length:
            return 0.0
        stairs = self.cycle_first_stair_count
        if updates <= rising:
            distance = updates
            width = rising
        else:
            distance = self._length - updates  # type: ignore[assignment]
            width = self._length - rising
            stairs = stairs if self.cycle_second_stair_count is None else self.cycle_second_stair_count
        return math.floor(distance * stairs / width) / stairs if stairs else distance / width

    def _decay_intervals(self, updates: int) -> float:
        return max(updates - self._length, 0) / self.decay_step_size if self.decay_step_size else 0.0


@dataclass(frozen=True, kw_only=True)
class _WarmingUp(Curve):
    warmup_num_steps: Natural = 1000
    warmup_type: Literal["log", "linear"] = "log"

    @property
    def _warmup(self) -> int:
        return max(self.warmup_num_steps, 2)

    def _warmth(self, updates: int) -> float:
        """From 0 up to 1."""
        if updates > self._warmup:
            return 1.0
        if updates == 0:
            return 0.0
        if self.warmup_type == "log":
            return math.log(updates, self._warmup)
        return (updates - 1) / self._warmup


@dataclass(frozen=True, kw_only=True)
class WarmupLR(_WarmingUp):
    warmup_min_lr: NonNegative = 0.0
    warmup_max_lr: NonNegative | None = None

    def lr(self, updates: int, base: float) -> float:
        peak = base if self.warmup_max_lr is None else self.warmup_max_lr
        return self.warmup_min_lr + (peak - self.warmup_min_lr) * self._warmth(updates)


@dataclass(frozen=True, kw_only=True)
class WarmupDecayLR(WarmupLR):
    total_num_steps: Natural
    warmup_max_lr: NonNegative | None = 1e-3

    def _warmth(self, updates: int) -> float:
        if updates <= self._warmup:
            return super()._warmth(updates)
        return max(self.total_num_steps + 1 - updates, 0) / max(self.total_num_steps - self._warmup, 1)


@dataclass(frozen=True, kw_only=True)
class WarmupCosineLR(_WarmingUp):
    total_num_steps: Natural
    warmup_min_ratio: NonNegative = 0.0
    cos_min_ratio: NonNegative = 1e-4

    def lr(self, updates: int, base: float) -> float:
        if updates == 0:
            return 0.0
        if updates <= self._warmup:
            return base * (self.warmup_min_ratio + (1 - self.warmup_min_ratio) * self._warmth(updates))
        progress = min((updates - self._warmup) / max(self.total_num_steps - self._warmup, 1), 1)
        return base * (self.cos_min_ratio + (1 - self.cos_min_ratio) * (1 + math.cos(math.pi * progress)) / 2)


CURVES: dict[str, type[Curve]] = {
    curve.__name__: curve for curve in (LRRangeTest, OneCycle, WarmupLR, WarmupDecayLR, WarmupCosineLR)
}


def curve_of(name: str, params: Mapping[str, Any]) -> Curve:
    return check_section(CURVES[name], dict(params), "scheduler.params")


class DeepSpeedSchedule:
    """One of them as `schedule.custom`. Without `total_num_steps` it is as long as the run."""

    def __init__(
        self,
        name: Literal["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"],
        params: dict[str, Any],
        peak: float,
        total_steps: int,
        steps_per_epoch: Any,
        warmup_ratio: float | None = None,
    ) -> None:
        params = dict(params)
        if "total_num_steps" in CURVES[name].__dataclass_fields__:
            params.setdefault("total_num_steps", total_steps)
        if warmup_ratio is not None:
            params["warmup_num_steps"] = math.ceil(warmup_ratio * total_steps)
        self._curve = curve_of(name, params)
        self._peak = peak

    def lr(self, updates: int) -> float:
        return self._curve.lr(updates, self._peak)

    def momentum(self, updates: int) -> float | None:
        return self._curve.momentum(updates)


def schedule_section(name: str, params: Mapping[str, Any], has_betas: bool) -> dict[str, Any]:
    """The config's `schedule` for a ds_config's scheduler, which may also be one of torch's."""
    if name not in CURVES:
        return {"type": f"torch.optim.lr_scheduler:{name}", **params}
    if name == "OneCycle" and not has_betas:
        params = {**params, "cycle_momentum": False}
    return {"type": "custom", "custom": {"type": "deepspeed_schedule", "name": name, "params": dict(params)}}
