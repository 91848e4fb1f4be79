"""The user's model without the memory of its weights."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from zerotrain.errors import InputError
from zerotrain.torch_internals import buffer_table, parameter_table

Build = Callable[[], Any]

# Stage 3 keeps this much whole while it builds a model, so any run has room for it.
_SMALL_MODEL_BYTES = 48 * 2**20


def build_hollow(build: Build) -> nn.Module:
    """The model with meta parameters and real buffers. One whose constructor reads its weights is built whole."""
    hollowed = WeakIdKeyDictionary()

    def hollow(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            return parameter
        if parameter not in hollowed:
            hollowed[parameter] = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        return hollowed[parameter]

    # Libraries wrap the failure in errors of their own. One with another cause comes again below.
    with contextlib.suppress(Exception), register_module_parameter_registration_hook(hollow):
        model = _checked(build())
        if not any(buffer.is_meta for buffer in model.buffers()):
            return model
    return _checked(build())


def build_computable(build: Build, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """A small model with its own weights. In a large one, all weights are views of one pool of random numbers."""
    model = build_hollow(build)
    sizes = [parameter.numel() for parameter in model.parameters() if parameter.is_meta]
    if sizes and 4 * sum(sizes) <= _SMALL_MODEL_BYTES:
        model = build()
        sizes = []
    pool = torch.empty(max(sizes, default=0), dtype=dtype, device=device).normal_(std=0.02)

    def weight(parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return (pool[: parameter.numel()].view(parameter.shape) if parameter.is_meta else parameter).to(device, dtype)

    return replace_tensors(model, weight, lambda buffer: buffer.to(device, copy=True), dtype)


def replace_tensors(
    model: nn.Module,
    weight: Callable[[torch.Tensor, torch.dtype], torch.Tensor],
    buffer: Callable[[torch.Tensor], torch.Tensor],
    dtype: torch.dtype,
) -> nn.Module:
    """Swap every parameter and buffer, and keep ties. Floating-point weights are asked for in `dtype`."""
    swapped = {
        p: nn.Parameter(weight(p.detach(), dtype if p.is_floating_point() else p.dtype), p.requires_grad)
        for p in model.parameters()
    }
    for module in model.modules():
        for name, parameter in parameter_table(module).items():
            if parameter is not None:
                setattr(module, name, swapped[parameter])
        buffer_table(module).update(
            {name: buffer(value) for name, value in buffer_table(module).items() if value is not None}
        )
    return model


def _checked(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"model must give a torch.nn.Module, not {type(model).__name__}.")
    return model
