"""Stops autograd from keeping a gathered weight, or its half copy, alive after its unit is released."""

import contextlib
from typing import Any, NamedTuple

import torch


class _Recipe(NamedTuple):
    """How to make a saved tensor again from a parameter, once that is gathered for the backward pass."""

    parameter: torch.Tensor
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


def checkpoint_region() -> object:
    """What stands for the call of torch's `checkpoint` that is running, or None."""
    hook = _active_hook()
    return hook if getattr(hook, "__module__", None) == "torch.utils.checkpoint" else None


def _active_hook() -> Any:
    # torch 2.5 cannot tell.
    hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)(True)
    return hooks and hooks[0]


def saved_by_reference(opening: Any) -> contextlib.AbstractContextManager[Any]:
    """While active, weights lent by the `Open` node `opening` are saved as references to their parameters."""
    if opening is None or _active_hook():
        # Hooks do not stack, and those of the model's own checkpointing save less still.
        return contextlib.nullcontext()
    parameters, gate_id = opening.parameters, id(opening)

    def pack(tensor: torch.Tensor) -> Any:
        base = tensor if tensor._base is None else tensor._base
        node, output = base.grad_fn, base.output_nr
        if type(node).__name__ == "ToCopyBackward0" and base.is_contiguous():
            node, output = node.next_functions[0]  # type: ignore[union-attr]
        if id(node) != gate_id or output == 0 or tensor.device != parameters[output - 1].device:
            return tensor.detach(), tensor._version
        offset = tensor.storage_offset() - base.storage_offset()
        return _Recipe(parameters[output - 1], tensor.dtype, tensor.shape, tensor.stride(), int(offset))

    return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)


def _unpack(packed: Any) -> torch.Tensor:
    if isinstance(packed, _Recipe):
        weight = packed.parameter.detach().to(packed.dtype)
        return weight.as_strided(packed.shape, packed.stride, weight.storage_offset() + packed.offset)
    tensor, version = packed
    # Autograd leaves this check to the hooks.
    if tensor._version != version:
        raise RuntimeError(
            f"A tensor of shape {list(tensor.shape)} that the backward pass needs was modified by an inplace operation."
        )
    return tensor
