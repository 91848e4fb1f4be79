"""Parameter groups, torch's own optimizers, and the state that all of them keep."""

from collections.abc import Iterable
from typing import Any

import torch

from zerotrain.config.patterns import select
from zerotrain.config.schema import OptimizerConfig

Groups = list[dict[str, Any]]


def group_names(config: OptimizerConfig, trainable: Iterable[str], every_name: dict[str, str]) -> Groups:
    """Groups whose "params" are names. The first match wins. `every_name` maps tied names to the first one."""
    left = dict.fromkeys(trainable)
    groups = []
    for i, group in enumerate(config.groups):
        matched = {every_name[name] for name in select(every_name, group.match, f"optimizer.groups[{i}].match")}
        decay = config.decay if group.weight_decay is None else group.weight_decay
        groups.append({"params": [n for n in left if n in matched], "lr_scale": group.lr_scale, "weight_decay": decay})
        left = {name: None for name in left if name not in matched}
    groups.append({"params": list(left), "lr_scale": 1.0, "weight_decay": config.decay})
    return [group for group in groups if group["params"]]


def adam_arguments(config: OptimizerConfig) -> dict[str, Any]:
    return {"lr": config.lr, "betas": config.betas, "eps": config.eps, "weight_decay": config.decay}


def torch_optimizer(config: OptimizerConfig) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """The class and arguments of torch's own fused optimizer."""
    if config.type == "sgd":
        return torch.optim.SGD, {"lr": config.lr, "momentum": config.momentum, "nesterov": config.nesterov}
    cls = torch.optim.AdamW if config.type == "adamw" else torch.optim.Adam
    return cls, {**adam_arguments(config), "amsgrad": bool(config.amsgrad), "fused": True}


def wants_engine_adam(config: OptimizerConfig) -> bool:
    """The engines' kernels do plain Adam and AdamW only."""
    return config.type != "sgd" and not config.amsgrad


def moment_names(config: OptimizerConfig) -> list[str]:
    """The per-weight tensors of the optimizer's state."""
    if config.type == "sgd":
        return ["momentum_buffer"] if config.momentum else []
    return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if config.amsgrad else [])]


def step_counter(optimizer: torch.optim.Optimizer, updates: int, device: torch.device) -> Any:
    """`updates` in the form that this optimizer keeps."""
    is_torch = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
    return torch.tensor(float(updates), device=device) if is_torch else updates


def forget_beta_powers(optimizer: torch.optim.Optimizer) -> None:
    """Make an engine's CPU Adam kernel compute beta^step afresh.

    The kernels keep running products, whose rounding a resumed run could not repeat. They start over when the
    betas change, so step a scratch weight with other betas.
    """
    scratch = torch.zeros(1)
    scratch.grad = torch.zeros(1)
    groups = optimizer.param_groups
    optimizer.param_groups = [{**optimizer.defaults, "params": [scratch], "betas": (0.25, 0.25)}]
    optimizer.step()
    optimizer.param_groups = groups
    del optimizer.state[scratch]
