"""The keys of the `schedule` section."""

from dataclasses import dataclass, field
from typing import Any, Literal

from zerotrain.config.hints import (
    ClassName,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    PositiveFraction,
    Spec,
    Typed,
)
from zerotrain.errors import InputError

BuiltInSchedule = Literal["constant", "step", "multistep", "cosine", "linear", "onecycle", "plateau", "custom"]

# The keys that each type uses, beside those that all use.
KEYS_BY_TYPE = {
    "step": ("step_size", "gamma"),
    "multistep": ("milestones", "gamma"),
    "cosine": ("min_lr",),
    "linear": ("min_lr",),
    "onecycle": ("pct_start", "div_factor", "final_div_factor", "cycle_momentum", "base_momentum", "max_momentum"),
    "plateau": ("key", "mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "min_lr"),
    "custom": ("custom",),
}


@dataclass(frozen=True)
class ScheduleConfig(Typed):
    COMMON = ("type", "unit", "warmup", "warmup_ratio", "warmup_start")

    type: BuiltInSchedule | ClassName = "constant"
    unit: Literal["steps", "epochs"] = "steps"
    warmup: NonNegative | None = 0
    warmup_ratio: Fraction | None = field(default=None, kw_only=True)
    warmup_start: NonNegative | None = None
    step_size: Count | None = None
    milestones: list[Count] = field(default_factory=list)
    gamma: Positive = 0.1
    min_lr: NonNegative = 0.0
    pct_start: PositiveFraction = 0.3
    div_factor: Positive = 25.0
    final_div_factor: Positive = 1e4
    cycle_momentum: bool = True
    base_momentum: Fraction = 0.85
    max_momentum: Fraction = 0.95
    custom: Spec | None = None
    key: str | None = None
    mode: Literal["min", "max"] | None = None
    factor: PositiveFraction = 0.1
    patience: Natural = 10
    threshold: NonNegative = 1e-4
    threshold_mode: Literal["rel", "abs"] = "rel"
    cooldown: Natural = 0

    def __post_init__(self) -> None:
        if self.warmup and self.warmup_ratio:
            raise InputError("Set at most one of schedule.warmup and schedule.warmup_ratio.")
        for kind, key in [("step", "step_size"), ("multistep", "milestones"), ("custom", "custom")]:
            if self.type == kind and not getattr(self, key):
                raise InputError(f'schedule.type="{kind}" needs schedule.{key}.')

    @classmethod
    def of_object(cls, built: Any) -> None:
        if hasattr(built, "optimizer"):
            name = f"{type(built).__module__}:{type(built).__qualname__}"
            raise InputError(
                "schedule is a built scheduler, which is tied to an optimizer that will not be stepped. "
                f'Name its class and arguments: schedule=dict(type="{name}", ...).'
            )
