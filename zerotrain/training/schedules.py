"""The rate and momentum, as pure functions of the number of updates so far."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from zerotrain.config.building import build
from zerotrain.config.schema import ScheduleConfig


@dataclass
class Schedule:
    """A custom one is also given the last three fields, and has `lr(updates)` and maybe `momentum(updates)`."""

    config: ScheduleConfig
    peak: float
    total_steps: int
    steps_per_epoch: Fraction

    def __post_init__(self) -> None:
        spec = self.config.custom if self.config.type == "custom" else None
        run = {"peak": self.peak, "total_steps": self.total_steps, "steps_per_epoch": self.steps_per_epoch}
        self._custom: Any = build(spec | run if isinstance(spec, dict) else spec, "schedule.custom")

    def lr(self, updates: int) -> float:
        config = self.config
        unit = self.steps_per_epoch if config.unit == "epochs" else 1
        warmup = math.ceil(config.warmup * unit)
        elapsed = updates // unit
        if config.type == "step":
            rate = self.peak * config.gamma ** (elapsed // (config.step_size or 1))
        elif config.type == "multistep":
            rate = self.peak * config.gamma ** sum(elapsed >= milestone for milestone in config.milestones)
        elif config.type == "cosine":
            rate = cosine(self.peak, config.min_lr, (updates - warmup) / max(self.total_steps - warmup, 1))
        elif config.type == "onecycle":
            first = self.peak / config.div_factor
            rate = self._cycle(updates, first, self.peak, first / config.final_div_factor)
        elif config.type == "custom":
            rate = float(self._custom.lr(updates))
        else:
            rate = self.peak
        if updates >= warmup:
            return rate
        start = 1 / (warmup + 1) if config.warmup_start is None else config.warmup_start
        return rate * (start + (1 - start) * updates / warmup)

    def momentum(self, updates: int) -> float | None:
        """Adam's first beta, or SGD's momentum. None leaves the optimizer's own."""
        config = self.config
        if hasattr(self._custom, "momentum"):
            return self._custom.momentum(updates)
        if config.type != "onecycle" or not config.cycle_momentum:
            return None
        return self._cycle(updates, config.max_momentum, config.base_momentum, config.max_momentum)

    def _cycle(self, updates: int, first: float, turning: float, last: float) -> float:
        turn = self.config.pct_start * self.total_steps - 1
        if updates < turn:
            return cosine(first, turning, updates / turn)
        return cosine(turning, last, (updates - turn) / (self.total_steps - 1 - turn))


def cosine(first: float, last: float, fraction: float) -> float:
    """Half a cosine wave from `first` to `last`, flat outside fractions 0 to 1."""
    return last + (first - last) * (1 + math.cos(math.pi * min(max(fraction, 0.0), 1.0))) / 2
