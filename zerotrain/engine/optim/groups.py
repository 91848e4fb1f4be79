"""Which optimizer, with which settings, each parameter has."""

import copy
import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from zerotrain.config.build import check_spec, locate
from zerotrain.config.schema.optimizer import OptimizerConfig
from zerotrain.engine.optim.lion import Lion
from zerotrain.errors import InputError
from zerotrain.utils.patterns import select

# Each weight's update depends on that weight alone. A subclass may do anything, so only these very classes count.
_ELEMENTWISE = {
    getattr(torch.optim, name)
    for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
} | {Lion}


@dataclass(eq=False)
class Group:
    # Where the config names the optimizer.
    key: str
    cls: type[torch.optim.Optimizer]
    arguments: dict[str, Any]
    names: list[str]
    # What a torch optimizer's group holds. It is read at each step. For a built optimizer it is that very group.
    settings: dict[str, Any] = field(default_factory=dict)
    # Plain values to set on each new optimizer.
    attributes: dict[str, Any] = field(default_factory=dict)
    lr_scale: float = 1.0
    # Plain Adam or AdamW, for which an engine may have a kernel. True for AdamW.
    decoupled: bool | None = None
    state_bits: int = 32
    # The settings and the rate at the start, the rate being before `lr_scale`.
    first: dict[str, Any] = field(default_factory=dict)
    base_rate: float = 0.0

    @property
    def elementwise(self) -> bool:
        return self.cls in _ELEMENTWISE

    @property
    def rate(self) -> float:
        return self.base_rate * self.lr_scale

    def begin(self) -> None:
        self.base_rate = float(self.settings.get("lr") or 0)
        if self.base_rate and self.lr_scale != 1:
            self.settings["lr"] = self.rate
        self.first = self.current()

    def share_of(self, main_rate: float) -> float:
        return self.lr_scale * (1 if self.base_rate == main_rate else self.base_rate / main_rate)

    def set_momentum(self, momentum: float) -> None:
        if "betas" not in self.settings and "momentum" not in self.settings:
            raise InputError(
                f"{self.key}: {self.cls.__name__} has no momentum to set. Turn that part of the schedule off."
            )
        betas = self.settings.get("betas")
        if betas:
            self.settings["betas"] = (momentum, *betas[1:])
        else:
            self.settings["momentum"] = momentum

    def current(self) -> dict[str, Any]:
        settings = {key: value for key, value in self.settings.items() if key not in ("params", "param_names")}
        # A scheduler writes into a rate that is a tensor.
        if isinstance(settings.get("lr"), torch.Tensor):
            settings["lr"] = float(settings["lr"])
        return settings

    def changed_settings(self) -> dict[str, Any]:
        """Those that are not as at the start."""
        return {key: value for key, value in self.current().items() if repr(value) != repr(self.first.get(key))}

    def build(self, weights: list[torch.Tensor]) -> Any:
        # The class may keep counts in the containers among its settings.
        own = self.current()
        for key, value in own.items():
            if isinstance(value, list | dict | torch.Tensor):
                own[key] = copy.deepcopy(value)
        optimizer = self.cls([own | {"params": weights}], **self.arguments)
        vars(optimizer).update(self.attributes)
        return optimizer


def make_groups(config: OptimizerConfig, names: Iterable[str], every_name: dict[str, str]) -> list[Group]:
    """Those of `config.groups`, and then the rest. `every_name` maps tied names to the first one."""
    groups = []
    for i, (part, members) in enumerate(zip([*config.groups, None], _members(config, names, every_name), strict=True)):
        if part and part.optimizer:
            group = _group(part.optimizer, f"optimizer.groups[{i}].optimizer", members)
        else:
            group = _group(config, "optimizer", members)
        if part and part.weight_decay is not None:
            group.settings["weight_decay"] = part.weight_decay
        group.lr_scale = part.lr_scale if part else 1.0
        groups.append(group)
    return groups


def group_names(config: OptimizerConfig, trainable: Iterable[str], every_name: dict[str, str]) -> list[dict[str, Any]]:
    """The groups as a plain loop would give them to one of torch's optimizers, with names for "params"."""
    return [
        {"params": group.names, "lr_scale": group.lr_scale, "weight_decay": config.decay, **group.settings}
        for group in make_groups(config, trainable, every_name)
        if group.names
    ]


def _members(config: OptimizerConfig, names: Iterable[str], every_name: dict[str, str]) -> list[list[str]]:
    """The first match wins."""
    left = list(names)
    members = []
    for i, part in enumerate(config.groups):
        matched = {every_name[name] for name in select(every_name, part.match, f"optimizer.groups[{i}].match")}
        members.append([name for name in left if name in matched])
        left = [name for name in left if name not in matched]
    return [*members, left]


def _group(config: OptimizerConfig, key: str, names: list[str]) -> Group:
    if config.names_a_class:
        cls = locate(config.type, key)
        if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
            raise InputError(f"{key}.type: {config.type} is not a subclass of torch.optim.Optimizer.")
        first = next(iter(inspect.signature(cls).parameters))
        _, given = check_spec({"type": config.type, **config.arguments, first: None}, key)
        return Group(key, cls, {name: value for name, value in given.items() if name != first}, names)
    arguments: dict[str, Any] = {"lr": config.lr, "weight_decay": config.decay}
    if config.type == "sgd":
        arguments |= {"momentum": config.momentum, "nesterov": config.nesterov}
        return Group(key, torch.optim.SGD, arguments, names)
    arguments |= {"betas": config.betas, "eps": config.eps, "amsgrad": bool(config.amsgrad), "fused": True}
    decoupled = config.type == "adamw"
    cls = torch.optim.AdamW if decoupled else torch.optim.Adam
    plain = None if config.amsgrad else decoupled
    return Group(key, cls, arguments, names, decoupled=plain, state_bits=config.state_bits)
