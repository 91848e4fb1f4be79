"""Which optimizer, with which settings, each parameter has."""

import copy
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from zerotrain.config.building import resolve
from zerotrain.config.optimizer import OptimizerConfig
from zerotrain.config.patterns import select
from zerotrain.errors import InputError

# Each weight's update depends on that weight alone. A subclass may do anything, so only these very classes count.
_ELEMENTWISE = {
    getattr(torch.optim, name)
    for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
}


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
    has_kernel: bool = False

    @property
    def elementwise(self) -> bool:
        return self.has_kernel or self.cls in _ELEMENTWISE

    def current(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key not in ("params", "param_names")}

    def build(self, weights: list[torch.Tensor]) -> Any:
        optimizer = self.cls([{**copy.deepcopy(self.current()), "params": weights}], **self.arguments)
        vars(optimizer).update(self.attributes)
        return optimizer


def make_groups(config: OptimizerConfig, names: Iterable[str], every_name: dict[str, str]) -> list[Group]:
    """Those of `config.groups`, and then the rest. `every_name` maps tied names to the first one."""
    groups = []
    for i, (part, members) in enumerate(zip([*config.groups, None], _members(config, names, every_name), strict=True)):
        own = part.optimizer if part else None
        group = _group(own or config, f"optimizer.groups[{i}].optimizer" if own else "optimizer", members)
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


def adopt_groups(built: Any, parameters: Mapping[str, torch.Tensor]) -> list[Group]:
    """The groups of the user's own optimizer. Its class is built anew, for the weights that this rank updates."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    known = {**vars(built), **built.defaults}
    arguments = {key: known[key] for key in list(inspect.signature(type(built)).parameters)[1:] if key in known}
    plain = (bool, int, float, str, type(None))
    attributes = {key: value for key, value in vars(built).items() if isinstance(value, plain) and key[0] != "_"}
    groups = []
    for i, settings in enumerate(built.param_groups):
        if strangers := [parameter for parameter in settings["params"] if id(parameter) not in names]:
            raise InputError(
                f"Group {i} of the optimizer holds a tensor of shape {list(strangers[0].shape)} that is not a "
                "parameter of the model. Give the very model that the optimizer was built on, and no function."
            )
        members = [names[id(parameter)] for parameter in settings["params"]]
        groups.append(Group("optimizer", type(built), arguments, members, settings, attributes))
    return groups


def _members(config: OptimizerConfig, names: Iterable[str], every_name: dict[str, str]) -> list[list[str]]:
    """The first match wins."""
    left, members = list(names), []
    for i, part in enumerate(config.groups):
        matched = {every_name[name] for name in select(every_name, part.match, f"optimizer.groups[{i}].match")}
        members.append([name for name in left if name in matched])
        left = [name for name in left if name not in matched]
    return [*members, left]


def _group(config: OptimizerConfig, key: str, names: list[str]) -> Group:
    if config.names_a_class:
        cls = resolve(config.type, f"{key}.type")
        if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
            raise InputError(f"{key}.type: {config.type} is not a subclass of torch.optim.Optimizer.")
        return Group(key, cls, dict(config.arguments), names)
    arguments: dict[str, Any] = {"lr": config.lr, "weight_decay": config.decay}
    if config.type == "sgd":
        return Group(key, torch.optim.SGD, arguments | {"momentum": config.momentum, "nesterov": config.nesterov}, names)
    arguments |= {"betas": config.betas, "eps": config.eps, "amsgrad": bool(config.amsgrad), "fused": True}
    cls, decoupled = (torch.optim.AdamW, True) if config.type == "adamw" else (torch.optim.Adam, False)
    return Group(key, cls, arguments, names, decoupled=None if config.amsgrad else decoupled)
