"""Asks mmengine's own optimizer constructor, or the config's, for each parameter's rate and weight decay."""

import glob
from collections import defaultdict
from typing import Any

import torch
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS

from zerotrain.integrations.mmengine.library import building
from zerotrain.integrations.mmengine.portable import unpack


def find_groups(spec: dict[str, Any], wrapper: dict[str, Any]) -> tuple[list[dict[str, Any]], list[str]]:
    """optimizer.groups for the model of `spec`, and the names of any other settings in which the groups differ."""
    torch.set_num_threads(1)
    with building("model", spec["scope"], spec["imports"]):
        try:
            with torch.device("meta"):
                model = MODELS.build(unpack(spec["config"]))
        except (RuntimeError, TypeError):
            # Its constructor reads a tensor's values.
            model = MODELS.build(unpack(spec["config"]))
    with building("optim_wrapper", spec["scope"], spec["imports"]):
        optimizer = build_optim_wrapper(model, unpack(wrapper)).optimizer
    base, others = optimizer.defaults, set()
    settings: dict[torch.Tensor, tuple[float, float]] = {}
    for group in optimizer.param_groups:
        scale = group["lr"] / base["lr"] if base["lr"] else 1.0
        settings |= dict.fromkeys(group["params"], (scale, group["weight_decay"]))
        others |= {key for key in base if key not in ("lr", "weight_decay") and group[key] != base[key]}
    names = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            # One that the constructor left out stays as it is.
            names[settings.get(parameter, (0.0, 0.0))].append(glob.escape(name))
    names.pop((1.0, base["weight_decay"]), None)
    groups = [{"match": match, "lr_scale": scale, "weight_decay": decay} for (scale, decay), match in names.items()]
    return groups, sorted(others)
