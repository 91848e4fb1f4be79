"""The keys of the `schedule` section."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from zerotrain.config.hints import Below, Count, Fraction, NonNegative, Over, Positive, Spec
from zerotrain.errors import InputError


@dataclass(frozen=True)
class ScheduleConfig:
    type: Literal["constant", "step", "multistep", "cosine", "onecycle", "custom"] = "constant"
    unit: Literal["steps", "epochs"] = "steps"
    warmup: NonNegative = 0
    warmup_start: NonNegative | None = None
    step_size: Count | None = None
    milestones: list[Count] = field(default_factory=list)
    gamma: Positive = 0.1
    min_lr: NonNegative = 0.0
    pct_start: Annotated[float, Over(0), Below(1)] = 0.3
    div_factor: Positive = 25.0
    final_div_factor: Positive = 1e4
    cycle_momentum: bool = True
    base_momentum: Fraction = 0.85
    max_momentum: Fraction = 0.95
    custom: Spec | None = None

    def __post_init__(self) -> None:
        for kind, key in [("step", "step_size"), ("multistep", "milestones"), ("custom", "custom")]:
            if self.type == kind and not getattr(self, key):
                raise InputError(f'schedule.type="{kind}" needs schedule.{key}.')
