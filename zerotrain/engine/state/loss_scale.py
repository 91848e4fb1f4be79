"""Dynamic loss scaling for fp16. The engines' own scalers differ, so they are off and this one serves all."""

from dataclasses import dataclass
from typing import Any

from zerotrain.config.schema import EngineConfig

_LARGEST = 2.0**24


@dataclass
class LossScale:
    dynamic: bool
    window: int
    hysteresis: int
    value: float
    clean_steps: int = 0
    # Since the scale last rose.
    overflows: int = 0

    @classmethod
    def from_config(cls, config: EngineConfig) -> "LossScale":
        dynamic = config.precision == "fp16"
        value = float(config.loss_scale) if dynamic else 1.0
        return cls(dynamic, config.loss_scale_window, config.loss_scale_hysteresis, value)

    def saved(self) -> dict[str, Any] | None:
        if not self.dynamic:
            return None
        return {"value": self.value, "clean_steps": self.clean_steps, "overflows": self.overflows}

    def load(self, saved: dict[str, Any] | None) -> None:
        if saved and self.dynamic:
            self.value = saved["value"]
            self.clean_steps = saved["clean_steps"]
            self.overflows = saved.get("overflows", 0)

    def after_overflow(self) -> None:
        self.overflows += 1
        if self.overflows >= self.hysteresis:
            self.value = max(self.value / 2, 1.0)
        self.clean_steps = 0

    def after_update(self) -> None:
        if self.dynamic:
            self.clean_steps += 1
        if self.clean_steps >= self.window:
            self.value = min(self.value * 2, max(self.value, _LARGEST))
            self.clean_steps = 0
            self.overflows = 0
