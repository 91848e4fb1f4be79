"""The plain loop's optimizers: torch's own or the user's class, on whole parameters, with no code of the engines."""

import fnmatch
from typing import Any

import torch
from torch import nn

from zerotrain.config.build import locate
from zerotrain.config.schema import OptimizerConfig
from zerotrain.utils.patterns import uncompiled


class PlainOptimizers:
    """One for each of `optimizer.groups`, and one for the rest. Frozen parameters are in them too, as they may thaw."""

    def __init__(self, config: OptimizerConfig, model: nn.Module) -> None:
        self.optimizers = [config.built] if config.built else _for_groups(config, model)
        self.groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self.parameters = [parameter for group in self.groups for parameter in group["params"]]
        self._first_rates = [group.get("lr") for group in self.groups]
        self._peak = self._first_rates[0 if config.built else -1]

    def step(self, rates: float | list[float], momentum: float | None) -> None:
        for i, (group, first) in enumerate(zip(self.groups, self._first_rates, strict=True)):
            if isinstance(rates, list):
                group["lr"] = rates[i]
            elif first and self._peak:
                group["lr"] = rates * (first / self._peak)
            if momentum is not None and "betas" in group:
                group["betas"] = momentum, *group["betas"][1:]
            elif momentum is not None and "momentum" in group:
                group["momentum"] = momentum
        for optimizer in self.optimizers:
            optimizer.step()


def _for_groups(config: OptimizerConfig, model: nn.Module) -> list[Any]:
    left = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
    named = list(model.named_parameters(remove_duplicate=False))
    optimizers = []
    for rule in config.groups:
        matched = {
            p for name, p in named if any(fnmatch.fnmatch(*map(uncompiled, (name, pattern))) for pattern in rule.match)
        }
        optimizers.append(_build(rule.optimizer or config, [p for p in left if p in matched]))
        group = optimizers[-1].param_groups[0]
        if group.get("lr"):
            group["lr"] *= rule.lr_scale
        if rule.weight_decay is not None:
            group["weight_decay"] = rule.weight_decay
        left = [p for p in left if p not in matched]
    return [*optimizers, _build(config, left)]


def _build(config: OptimizerConfig, parameters: list[nn.Parameter]) -> Any:
    groups = [{"params": parameters}]
    if config.names_a_class:
        return locate(config.type, "optimizer")(groups, **config.arguments)
    if config.type == "sgd":
        return torch.optim.SGD(groups, config.lr, config.momentum, weight_decay=config.decay, nesterov=config.nesterov)
    cls = torch.optim.AdamW if config.type == "adamw" else torch.optim.Adam
    return cls(groups, config.lr, config.betas, config.eps, config.decay, amsgrad=bool(config.amsgrad))
