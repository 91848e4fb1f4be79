"""The user's model as it arrives: its lazy layers, and what no engine can train."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from zerotrain.errors import InputError
from zerotrain.runtime import devices, seeds
from zerotrain.tensors.batches import to_device
from zerotrain.torch_internals import initialize_lazy, is_lazy

# The parameter in which a quantised layer has the scales of its `weight`.
SCALES = "weight_scales"


def size_lazy_layers(model: nn.Module, example: Callable[[], Any]) -> None:
    """Give them the first weights that a first pass would. A copy makes that pass, so it leaves no other trace."""
    names = [name for name, module in model.named_modules() if is_lazy(module)]
    if not names:
        return
    calls: dict[str, Any] = {}
    with seeds.state_kept(), torch.no_grad():
        clone = copy.deepcopy(model).to(devices.current()).train()
        for name in names:

            def note(_module: Any, *given: Any, name: str = name) -> None:
                calls.setdefault(name, given)

            clone.get_submodule(name).register_forward_pre_hook(note, prepend=True, with_kwargs=True)
        with torch.device("cpu"):
            batch = example()
        with torch.enable_grad():
            clone(to_device(batch, devices.current()))
    for name, (args, kwargs) in calls.items():
        layer: Any = model.get_submodule(name)
        initialize_lazy(layer, args, kwargs)


def check_built(model: nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise InputError(
                f"{name} belongs to a lazy layer that has seen no input. "
                "Give the layer its sizes, or call the model once before you hand it over."
            )


def unsaved_weights(model: nn.Module) -> set[str]:
    named = set(getattr(model, "not_in_checkpoints", ()))
    named |= {name.removesuffix("weight") + SCALES for name in named}
    return {name for name, parameter in model.named_parameters() if name in named and not parameter.requires_grad}


def is_quantised(value: object) -> bool:
    """Whether it is a parameter of bitsandbytes, which need not be installed."""
    return type(value).__module__.startswith("bitsandbytes") and isinstance(value, nn.Parameter)


def is_too_wide(parameter: torch.Tensor) -> bool:
    """The engines keep master weights in fp32."""
    return parameter.is_complex() or parameter.dtype == torch.float64


def check_frozen(too_wide: Mapping[str, torch.Tensor]) -> None:
    for name, parameter in too_wide.items():
        if parameter.requires_grad:
            if parameter.is_complex():
                way_out = "Keep it as torch.view_as_real gives it, and call torch.view_as_complex in forward"
            else:
                way_out = "Make it .float(), with any large offset in a float64 buffer"
            raise InputError(f"{name} is {parameter.dtype}, and every stage trains in fp32. {way_out}, or freeze it.")
