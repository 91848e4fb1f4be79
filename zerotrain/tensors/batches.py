"""Walks the tensors of a batch, however it nests."""

import copy
import dataclasses
import functools
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
import torch


def map_tensors(value: Any, function: Callable[[Any], Any], *, method: str = "", in_place: bool = False) -> Any:
    """Apply `function` to each tensor in `value`, and to each other object that has `method`.

    Containers are copied, unless `in_place`.
    """
    if isinstance(value, torch.Tensor) or callable(getattr(value, method, None)):
        return function(value)
    # An inner function that called itself would be a cycle, and keep what `function` holds until a collection.
    walk = functools.partial(map_tensors, function=function, method=method, in_place=in_place)
    if isinstance(value, tuple):
        parts = [walk(part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if isinstance(value, list | MutableMapping):
        container = value if in_place else copy.copy(value)
        keys = range(len(value)) if isinstance(value, list) else list(value)
        for key in keys:
            container[key] = walk(value[key])
        return container
    fields = _record_fields(value)
    if fields:
        record = value if in_place else copy.copy(value)
        for name in fields:
            object.__setattr__(record, name, walk(getattr(value, name)))
        return record
    return value


def _record_fields(value: Any) -> list[str]:
    """The attributes of a dataclass, or of any other object that holds a tensor."""
    if isinstance(value, type | torch.nn.Module):
        return []
    slots = [name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ())]
    declared = [*getattr(value, "__dict__", ()), *slots]
    names = [name for name in declared if name[:2] != "__" and hasattr(value, name)]
    is_record = dataclasses.is_dataclass(value) or any(isinstance(getattr(value, n), torch.Tensor) for n in names)
    return names if is_record else []


def pinned(batch: Any) -> Any:
    """The batch in page-locked memory, from which a GPU can fetch it while the host goes on."""

    def pin(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item.pin_memory() if hasattr(item, "pin_memory") else item
        if not item.is_cpu or item.layout is not torch.strided:
            return item
        # Pinning keeps the strides, and those of an expanded tensor cannot be written through.
        if 0 in item.stride():
            item = item.contiguous()
        return item.pin_memory()

    return map_tensors(batch, pin, method="to")


def to_device(batch: Any, device: torch.device | str) -> Any:
    """Move a batch, and never cast it."""
    device = torch.device(device)

    def move(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            moved = item.to(device)
            return item if moved is None else moved
        if device.type == "cuda":
            return pinned(item).to(device, non_blocking=True)
        return item.to(device)

    return map_tensors(batch, move, method="to")


def self_contained(value: Any) -> Any:
    """`value` on the host, in memory of its own. A view would keep all of its base, or a worker's shared file."""

    def copied(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.detach().clone()
        return item.copy() if isinstance(item, np.ndarray) else item

    return map_tensors(to_device(value, "cpu"), copied, method="__array__")


def to_host_at_once(value: Any) -> Any:
    """`value` with its scalar tensors on the host, for one wait however many there are."""
    scalars: list[torch.Tensor] = []
    map_tensors(value, scalars.append)
    remote = [scalar.double() for scalar in scalars if not scalar.is_cpu]
    fetched = iter(torch.stack(remote).cpu() if remote else ())
    return map_tensors(value, lambda scalar: scalar if scalar.is_cpu else next(fetched).to(scalar.dtype))
