"""The user's model without the memory of its weights."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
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

_is_planning = ContextVar("is_planning", default=False)


@contextlib.contextmanager
def planning() -> Iterator[None]:
    token = _is_planning.set(True)
    try:
        yield
    finally:
        _is_planning.reset(token)


def is_planning() -> bool:
    """Whether the model is built and run only to be measured. It then needs no saved weights, and has no values."""
    return _is_planning.get()


def meta_parameters() -> contextlib.AbstractContextManager[Any]:
    """In here, modules get meta parameters and real buffers."""
    replacements = WeakIdKeyDictionary()

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            return parameter
        if parameter not in replacements:
            replacements[parameter] = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        return replacements[parameter]

    return register_module_parameter_registration_hook(to_meta)


def build_on_meta(build: Build) -> nn.Module:
    """The model with meta parameters and real buffers. One whose constructor reads its weights is built whole."""
    # Libraries wrap the failure in errors of their own. One with another cause comes again below.
    with contextlib.suppress(Exception), meta_parameters():
        model = _checked(build())
        if not any(buffer.is_meta for buffer in model.buffers()):
            return model
    return _checked(build())


def build_runnable(build: Build) -> nn.Module:
    """A small model with its own weights, or a large one on meta. Either is ready after `fill`."""
    model = build_on_meta(build)
    sizes = _meta_sizes(model)
    return build() if sizes and 4 * sum(sizes) <= _SMALL_MODEL_BYTES else model


def fill(model: nn.Module, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """The weights that are on meta become views of one pool of random numbers."""
    pool = torch.empty(max(_meta_sizes(model), default=0), dtype=dtype, device=device).normal_(std=0.02)

    def weight(parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if parameter.is_meta:
            parameter = pool[: parameter.numel()].view(parameter.shape)
        return parameter.to(device, dtype)

    return replace_tensors(model, weight, lambda buffer: buffer.to(device, copy=True), dtype)


def replace_tensors(
    model: nn.Module,
    weight: Callable[[torch.Tensor, torch.dtype], torch.Tensor],
    buffer: Callable[[torch.Tensor], torch.Tensor],
    dtype: torch.dtype,
) -> nn.Module:
    """Swap every parameter and buffer, and keep ties. Floating-point weights are asked for in `dtype`."""
    swapped = {}
    for old in model.parameters():
        wanted = dtype if old.is_floating_point() else old.dtype
        swapped[old] = nn.Parameter(weight(old.detach(), wanted), old.requires_grad)
    for module in model.modules():
        for name, parameter in parameter_table(module).items():
            if parameter is not None:
                setattr(module, name, swapped[parameter])
        buffers = buffer_table(module)
        buffers.update({name: buffer(value) for name, value in buffers.items() if value is not None})
    return model


def _meta_sizes(model: nn.Module) -> list[int]:
    return [parameter.numel() for parameter in model.parameters() if parameter.is_meta]


def _checked(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"model must give a torch.nn.Module, not {type(model).__name__}.")
    return model
