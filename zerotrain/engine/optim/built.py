"""An optimizer that the user built. Its groups are followed, and its class is built anew for what each rank updates."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from zerotrain.engine.optim.groups import Group
from zerotrain.engine.optim.rule import OptimizerState, whole_state
from zerotrain.errors import InputError

_DEEPSPEEDS_ADAMS = ("deepspeed.ops.adam.fused_adam.FusedAdam", "deepspeed.ops.adam.cpu_adam.DeepSpeedCPUAdam")


def adopted_group(built: Any, settings: dict[str, Any], names: list[str]) -> Group:
    if f"{type(built).__module__}.{type(built).__name__}" in _DEEPSPEEDS_ADAMS and settings["bias_correction"]:
        # They are plain Adam, which works on pieces, and on whichever device those lie.
        is_decoupled = bool(built.adam_w_mode)
        cls = torch.optim.AdamW if is_decoupled else torch.optim.Adam
        return Group("optimizer", cls, {"fused": True}, names, settings, decoupled=is_decoupled)
    known = {**vars(built), **built.defaults}
    plain = (bool, int, float, str, type(None))
    arguments = {key: known[key] for key in list(inspect.signature(type(built)).parameters)[1:] if key in known}
    attributes = {key: value for key, value in vars(built).items() if isinstance(value, plain) and key[0] != "_"}
    return Group("optimizer", type(built), arguments, names, settings, attributes)


def adopt_groups(built: Any, parameters: Mapping[str, torch.Tensor]) -> list[Group]:
    names = {id(parameter): name for name, parameter in parameters.items()}
    for i, settings in enumerate(built.param_groups):
        strangers = [parameter for parameter in settings["params"] if id(parameter) not in names]
        if strangers:
            raise InputError(
                f"Group {i} of the optimizer holds a tensor of shape {list(strangers[0].shape)} that is not a "
                "parameter of the model. Give the very model that the optimizer was built on, and no function. "
                "If the loss has parameters, give both, as in torch.nn.ModuleList([model, criterion])."
            )
    return [adopted_group(built, group, [names[id(p)] for p in group["params"]]) for group in built.param_groups]


def take_state(built: Any, parameters: Mapping[str, torch.Tensor]) -> dict[str, OptimizerState]:
    """What the optimizer has from earlier steps or from `load_state_dict`. It is left without."""
    states = {}
    for name, parameter in parameters.items():
        state = built.state.pop(parameter, None)
        if state:
            states[name] = whole_state({"state": state})
    return states
