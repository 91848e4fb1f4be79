"""Walks the tensors of a batch, however it nests."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch


def map_tensors(value: Any, function: Callable[[Any], Any], *, method: str = "", in_place: bool = False) -> Any:
    """Apply `function` to each tensor in `value`, and to each other object that has `method`.

    Containers are copied, unless `in_place`.
    """

    def walk(item: Any) -> Any:
        if isinstance(item, torch.Tensor) or callable(getattr(item, method, None)):
            return function(item)
        if isinstance(item, tuple):
            parts = [walk(part) for part in item]
            return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
        if isinstance(item, list | MutableMapping):
            container = item if in_place else copy.copy(item)
            for key in range(len(item)) if isinstance(item, list) else list(item):
                container[key] = walk(item[key])
            return container
        if fields := _record_fields(item):
            record = item if in_place else copy.copy(item)
            for name in fields:
                object.__setattr__(record, name, walk(getattr(item, name)))
            return record
        return item

    return walk(value)


def _record_fields(value: Any) -> list[str]:
    """The attributes of a dataclass, or of any other object that holds a tensor."""
    if isinstance(value, type | torch.nn.Module):
        return []
    slots = [name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ())]
    names = [name for name in (*getattr(value, "__dict__", ()), *slots) if name[:2] != "__" and hasattr(value, name)]
    is_record = dataclasses.is_dataclass(value) or any(isinstance(getattr(value, n), torch.Tensor) for n in names)
    return names if is_record else []


def to_device(batch: Any, device: torch.device | str) -> Any:
    """Move a batch, and never cast it."""
    device = torch.device(device)

    def move(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            moved = item.to(device)
            return item if moved is None else moved
        if device.type == "cuda" and item.is_cpu and not item.is_sparse:
            # The loader pins lists and dicts; this catches what hides in other objects.
            item = item.pin_memory()
        return item.to(device, non_blocking=device.type == "cuda")

    return map_tensors(batch, move, method="to")
