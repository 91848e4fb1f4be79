"""Asks mmengine which class an optimizer is, and its optimizer constructor for each parameter's rate and decay."""

import glob
import inspect
from collections import defaultdict
from typing import Any

import torch
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS, OPTIMIZERS

from zerotrain.errors import InputError
from zerotrain.integrations.mmengine.library import building
from zerotrain.integrations.mmengine.portable import unpack
from zerotrain.utils.spelling import suggestion


def find_class(named: dict[str, Any], library: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The optimizer's type as "module:Class", and its defaults for the momentum."""
    found = unpack(named["type"])
    with (
        building("optim_wrapper.optimizer", **library),
        OPTIMIZERS.switch_scope_and_registry(named["_scope_"]) as registry,
    ):
        cls = registry.get(found) if isinstance(found, str) else found
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        raise InputError(
            f"optim_wrapper.optimizer.type={found} is no optimizer class in mmengine's registry. Name its module in "
            f"custom_imports, or check its spelling. {suggestion(str(found), OPTIMIZERS.module_dict)}"
        )
    defaults = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        if name in ("momentum", "betas") and parameter.default is not parameter.empty:
            defaults[name] = parameter.default
    return f"{cls.__module__}:{cls.__qualname__}", defaults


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
    base = optimizer.defaults
    others = set()
    settings: dict[torch.Tensor, tuple[float, float | None]] = {}
    for group in optimizer.param_groups:
        scale = group["lr"] / base["lr"] if base.get("lr") else 1.0
        settings |= dict.fromkeys(group["params"], (scale, group.get("weight_decay")))
        others |= {key for key in base if key not in ("lr", "weight_decay") and group[key] != base[key]}
    names = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            # One that the constructor left out stays as it is.
            names[settings.get(parameter, (0.0, 0.0))].append(glob.escape(name))
    names.pop((1.0, base.get("weight_decay")), None)
    groups = [{"match": match, "lr_scale": scale, "weight_decay": decay} for (scale, decay), match in names.items()]
    return groups, sorted(others)
