"""A ds_config's scheduler as the object that `initialize` returns."""

from typing import Any

import torch

from zerotrain.config.deepspeed_schedules import CURVES, ONE_CYCLE_BETA2, Curve, curve_of
from zerotrain.errors import InputError


class CurveScheduler:
    """It has the methods and the state of DeepSpeed's own."""

    def __init__(self, optimizer: torch.optim.Optimizer, name: str, params: dict[str, Any]) -> None:
        self.optimizer = optimizer
        groups = optimizer.param_groups
        self._curves = [_curve_of_group(name, params, i, len(groups)) for i in range(len(groups))]
        self._bases = [float(group["lr"]) for group in groups]
        self.step(-1)

    def get_lr(self) -> list[float]:
        updates = self.last_batch_iteration + 1
        return [curve.lr(updates, base) for curve, base in zip(self._curves, self._bases, strict=True)]

    def get_last_lr(self) -> list[float]:
        return self.get_lr()

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration: int = last_batch_iteration
        for group, curve, rate in zip(self.optimizer.param_groups, self._curves, self.get_lr(), strict=False):
            group["lr"] = rate
            momentum = curve.momentum(last_batch_iteration + 1)
            if momentum is not None and "betas" in group:
                group["betas"] = (momentum, ONE_CYCLE_BETA2)

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.last_batch_iteration = state["last_batch_iteration"]


def build_scheduler(optimizer: torch.optim.Optimizer, name: str, params: dict[str, Any]) -> Any:
    if name in CURVES:
        return CurveScheduler(optimizer, name, params)
    try:
        return getattr(torch.optim.lr_scheduler, name)(optimizer, **params)
    except (TypeError, ValueError) as error:
        raise InputError(f"scheduler.params: {name} refuses them. {error}") from None


def _curve_of_group(name: str, params: dict[str, Any], group: int, groups: int) -> Curve:
    """A list has a value for each group."""
    own = dict(params)
    for key, value in params.items():
        if isinstance(value, list | tuple):
            if len(value) != groups:
                raise InputError(f"scheduler.params.{key} has {len(value)} values, for {groups} optimizer groups.")
            own[key] = value[group]
    return curve_of(name, own)
