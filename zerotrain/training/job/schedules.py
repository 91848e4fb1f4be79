"""The rates and the momentum after a number of updates."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from zerotrain import protocols
from zerotrain.config.build import build, locate
from zerotrain.config.schema import BestMetric, ScheduleConfig
from zerotrain.config.schema.schedule import KEYS_BY_TYPE
from zerotrain.training.job.torch_scheduler import TorchScheduler


@dataclass
class Schedule:
    """A custom one is also given `peak`, `total_steps` and `steps_per_epoch`."""

    config: ScheduleConfig
    peak: float
    total_steps: int
    steps_per_epoch: Fraction
    # Only torch's classes treat each group by itself, or follow a score.
    group_rates: Sequence[float] = ()
    best: BestMetric | None = None

    def __post_init__(self) -> None:
        config = self.config
        self._unit = self.steps_per_epoch if config.unit == "epochs" else 1
        self._warmup = self._warmup_steps()
        self._custom: Any = self._build_custom() if config.type == "custom" else None
        self.scheduler = self._torch_scheduler() if config.names_a_class or config.type == "plateau" else None

    @property
    def follows_a_score(self) -> bool:
        return self.scheduler is not None and self.scheduler.key is not None

    def rates(self, updates: int) -> float | list[float]:
        """One for each group, or a number that all groups follow in proportion."""
        if self.scheduler is None:
            return self.lr(updates)
        return [rate * self._warmup_factor(updates) for rate in self.scheduler.rates(updates // self._unit)]

    def lr(self, updates: int) -> float:
        """The rate of a group that began at `peak`."""
        config = self.config
        elapsed = updates // self._unit
        after_warmup = (updates - self._warmup) / max(self.total_steps - self._warmup, 1)
        if self.scheduler:
            main = self.group_rates.index(self.peak) if self.peak in self.group_rates else 0
            rate = self.scheduler.rates(elapsed)[main]
        elif config.type == "step":
            rate = self.peak * config.gamma ** (elapsed // (config.step_size or 1))
        elif config.type == "multistep":
            rate = self.peak * config.gamma ** sum(elapsed >= milestone for milestone in config.milestones)
        elif config.type == "cosine":
            rate = cosine(self.peak, config.min_lr, after_warmup)
        elif config.type == "linear":
            rate = self.peak + (config.min_lr - self.peak) * min(max(after_warmup, 0.0), 1.0)
        elif config.type == "onecycle":
            first = self.peak / config.div_factor
            rate = self._cycle(updates, first, self.peak, first / config.final_div_factor)
        elif config.type == "custom":
            rate = float(self._custom.lr(updates))
        else:
            rate = self.peak
        return rate * self._warmup_factor(updates)

    def momentum(self, updates: int) -> float | None:
        """Adam's first beta, or SGD's momentum. None leaves the optimizer's own."""
        config = self.config
        if self.scheduler:
            return self.scheduler.momentum(updates // self._unit)
        if hasattr(self._custom, "momentum"):
            return self._custom.momentum(updates)
        if config.type != "onecycle" or not config.cycle_momentum:
            return None
        return self._cycle(updates, config.max_momentum, config.base_momentum, config.max_momentum)

    def _warmup_steps(self) -> int:
        config = self.config
        if config.warmup_ratio:
            return math.ceil(config.warmup_ratio * self.total_steps)
        warmup = config.warmup or 0
        if config.unit == "steps" and 0 < warmup < 1:
            # Part of one step means nothing. transformers reads such a number as a share of the run, too.
            return math.ceil(warmup * self.total_steps)
        return math.ceil(warmup * self._unit)

    def _build_custom(self) -> Any:
        spec = self.config.custom
        if isinstance(spec, dict):
            spec = spec | {"peak": self.peak, "total_steps": self.total_steps, "steps_per_epoch": self.steps_per_epoch}
        custom = build(spec, "schedule.custom")
        if custom is not None:
            protocols.refuse_near_misses(custom, protocols.Schedule, "schedule.custom")
        return custom

    def _torch_scheduler(self) -> TorchScheduler:
        config = self.config
        if config.type == "plateau":
            values = {key: getattr(config, key) for key in KEYS_BY_TYPE["plateau"]}
            given = {key: value for key, value in values.items() if value is not None}
            spec = {"type": "torch.optim.lr_scheduler:ReduceLROnPlateau"} | given
        else:
            spec = {"type": config.type} | config.arguments
            parameters = inspect.signature(locate(config.type, "schedule")).parameters
            for key in ("warmup", "warmup_ratio"):
                if key in parameters and getattr(config, key):
                    # The class warms up by itself.
                    spec[key] = getattr(config, key)
                    self._warmup = 0
        scheduler = TorchScheduler(spec, self.group_rates or [self.peak], self.best)
        scheduler.check_length((self.total_steps - 1) // self._unit + 1)
        return scheduler

    def _warmup_factor(self, updates: int) -> float:
        if updates >= self._warmup:
            return 1.0
        start = 1 / (self._warmup + 1) if self.config.warmup_start is None else self.config.warmup_start
        return start + (1 - start) * updates / self._warmup

    def _cycle(self, updates: int, first: float, turning: float, last: float) -> float:
        turn = self.config.pct_start * self.total_steps - 1
        if updates < turn:
            return cosine(first, turning, updates / turn)
        return cosine(turning, last, (updates - turn) / (self.total_steps - 1 - turn))


def cosine(first: float, last: float, fraction: float) -> float:
    """Half a cosine wave from `first` to `last`, flat outside fractions 0 to 1."""
    return last + (first - last) * (1 + math.cos(math.pi * min(max(fraction, 0.0), 1.0))) / 2
