"""Steps one of torch's scheduler classes on a stand-in optimizer, and reads the rates and the momentum from it."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from zerotrain.config.build import check_spec, locate
from zerotrain.config.read.resolving import to_json
from zerotrain.config.schema import BestMetric
from zerotrain.errors import InputError
from zerotrain.utils.spelling import suggestion

# A YAML or JSON config names these functions as "module:function".
_FUNCTIONS = ("lr_lambda", "scale_fn")
_NOT_PASSED_ON = {"weight_decay", "betas", "eps"}


class _StandIn(torch.optim.Optimizer):
    """It has the engine's groups and no weights. Its momentum stays None unless the scheduler sets one."""

    def __init__(self, rates: Sequence[float]) -> None:
        super().__init__([{"params": [], "lr": rate} for rate in rates], {"lr": rates[0], "momentum": None})

    def step(self, closure: Any = None) -> Any:
        return None


class TorchScheduler:
    """A scheduler has a past that the count of updates does not give, so checkpoints hold its state."""

    def __init__(self, spec: Mapping[str, Any], rates: Sequence[float], best: BestMetric | None) -> None:
        """`rates` has one for each group. A scheduler that follows a score takes `best`, unless `spec` has a key."""
        self._spec = dict(spec)
        self._first_rates = list(rates)
        self._scores: list[float] = []
        self.key: str | None = None
        cls = locate(spec["type"], "schedule")
        if isinstance(cls, type) and issubclass(cls, ReduceLROnPlateau):
            self.key = self._spec.pop("key", None) or (best.key if best else "loss")
            if best and best.key == self.key and "mode" in inspect.signature(cls).parameters:
                self._spec.setdefault("mode", best.mode)
        self._restart()

    def check_length(self, steps: int) -> None:
        """OneCycleLR would raise only when the run gets there."""
        length = getattr(self._scheduler, "total_steps", math.inf)
        if length < steps:
            raise InputError(f"The schedule is {length} steps long, and this run steps it {steps} times. Lengthen it.")

    def rates(self, position: int) -> list[float]:
        """After `position` steps of the scheduler."""
        return [float(group["lr"]) for group in self._groups_at(position)]

    def momentum(self, position: int) -> float | None:
        first, *others = {group["momentum"] for group in self._groups_at(position)}
        if others:
            raise InputError("schedule: all groups share one scheduled momentum. Give a number, and not a list.")
        return first

    def score_among(self, scores: Mapping[str, float]) -> float:
        if self.key is None or self.key not in scores:
            raise InputError(f'schedule.key: no score is called "{self.key}". {suggestion(str(self.key), scores)}')
        return scores[self.key]

    def follow(self, scores: Mapping[str, float]) -> None:
        self._scores.append(self.score_among(scores))
        self._scheduler.step(self._scores[-1])

    def state_dict(self) -> dict[str, Any]:
        groups = [{**group, "params": []} for group in self._optimizer.param_groups]
        # The constructor gives the functions back.
        own = {name: value for name, value in self._scheduler.state_dict().items() if not callable(value)}
        return dict(settings=self._settings(), position=self._position, scores=self._scores, groups=groups, own=own)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The saved state would bring its settings back. So with other settings, the past is gone through again."""
        self._scores = state["scores"] if self.key == state["settings"]["key"] else []
        self._restart()
        if state["settings"] == self._settings():
            self._scheduler.load_state_dict(state["own"])
            self._position = state["position"]
            for group, saved in zip(self._optimizer.param_groups, state["groups"], strict=True):
                group.update(saved)

    def _settings(self) -> Any:
        return to_json({"spec": self._spec, "rates": self._first_rates, "key": self.key})

    def _restart(self) -> None:
        self._optimizer = _StandIn(self._first_rates)
        self._position = 0
        self._scheduler: Any = _build(self._spec, self._optimizer, "schedule")
        # torch warns of a scheduler that steps before its optimizer ever has.
        self._optimizer.step()
        for score in self._scores:
            self._scheduler.step(score)

    def _groups_at(self, position: int) -> list[dict[str, Any]]:
        if position < self._position:
            self._restart()
        while self.key is None and self._position < position:
            self._scheduler.step()
            self._position += 1
        lost = _NOT_PASSED_ON.intersection(key for group in self._optimizer.param_groups for key in group)
        if lost:
            raise InputError(
                f"schedule: {type(self._scheduler).__name__} sets {min(lost)}, and only lr and momentum can be "
                "scheduled here. Step it in a loop of your own, around zerotrain.wrap with a built optimizer."
            )
        return self._optimizer.param_groups


def _build(spec: Any, optimizer: _StandIn, key: str) -> Any:
    if not isinstance(spec, Mapping) or ":" not in str(spec.get("type")):
        raise InputError(f'{key} must be a dict such as dict(type="torch.optim.lr_scheduler:StepLR"), not {spec!r}.')
    cls = locate(spec["type"], key)
    spec = dict(spec)
    if not (isinstance(cls, type) and issubclass(cls, LRScheduler)):
        raise InputError(
            f"{key}.type: {spec['type']} is not a subclass of torch.optim.lr_scheduler.LRScheduler. "
            'An object with a method lr(updates) goes in schedule.custom, with schedule.type="custom".'
        )
    parts = spec.get("schedulers")
    if isinstance(parts, list | tuple):
        spec["schedulers"] = [_build(part, optimizer, f"{key}.schedulers[{i}]") for i, part in enumerate(parts)]
    for name in _FUNCTIONS:
        if isinstance(spec.get(name), str):
            spec[name] = locate(spec[name], f"{key}.{name}")
    parameters = inspect.signature(cls).parameters
    optimizer_argument = "optimizer" if "optimizer" in parameters else next(iter(parameters))
    spec[optimizer_argument] = optimizer
    _, arguments = check_spec(spec, key)
    try:
        return cls(**arguments)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{key}: {cls.__name__} refuses its arguments. {type(error).__name__}: {error}") from None
