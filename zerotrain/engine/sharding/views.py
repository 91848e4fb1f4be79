"""Keeps up the views that a model has taken of its own parameters, as with `self.table = self.embed.weight.data`.

An engine moves each parameter into memory of its own, and such a view would stay behind with the first values.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from zerotrain.errors import InputError
from zerotrain.torch_internals import MODULE_KEYS, parameter_table, storage_id, tree_map_only


class _Follower(torch.Tensor):
    """Stands for a view of a parameter, and takes that view anew for each operation."""

    parameter: torch.Tensor
    layout_in_parameter: tuple[torch.Size, tuple[int, ...], int]
    carries_gradient: bool

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.current, (args, kwargs or {}))
        return func(*args, **kwargs)

    def current(self) -> torch.Tensor:
        shape, stride, offset = self.layout_in_parameter
        parameter = self.parameter if self.carries_gradient else self.parameter.detach()
        return parameter.view(-1)[offset:].as_strided(shape, stride)

    def __deepcopy__(self, _memo: Any) -> torch.Tensor:
        return self.current().detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.current().detach().clone().__reduce_ex__(protocol)


class _Extent(NamedTuple):
    """The bytes of a storage that a tensor lies in."""

    storage: int
    start: int
    stop: int

    def covers(self, other: "_Extent") -> bool:
        return self.storage == other.storage and self.start <= other.start and other.stop <= self.stop


class _KeptView(NamedTuple):
    """A view in a module's attributes, or in a list or dict there."""

    holder: Any
    key: Any
    follower: _Follower


class Views:
    """Make it before an engine moves the parameters."""

    def __init__(self, model: nn.Module, originals: Mapping[str, nn.Parameter]) -> None:
        self._originals = originals
        self._by_storage: dict[int, list[tuple[str, _Extent]]] = {}
        for name, original in originals.items():
            extent = _extent_of(original)
            if extent and original.is_contiguous():
                self._by_storage.setdefault(extent.storage, []).append((name, extent))
        self._kept: list[_KeptView] = []
        for holder, key, tensor in _attributes(model):
            under = self._parameter_under(tensor)
            if under:
                self._kept.append(_KeptView(holder, key, _follower(tensor, originals[under])))
        # Other entries of the state_dict that lie in a parameter's memory.
        self._sharing = [
            (name, tensor, under)
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
            if (under := self._parameter_under(tensor))
        ]

    def follow(self, gathers: bool) -> None:
        """Once the engine has the parameters."""
        for name, tensor, under in self._sharing:
            original = self._originals[under]
            extent = None if gathers else _extent_of(original)
            still_shared = extent is not None and extent.covers(_extent_of(tensor) or _Extent(0, 0, 0))
            if (original.requires_grad or tensor.requires_grad) and not still_shared:
                raise InputError(
                    f"{name} lies in the memory of {under}, and this engine keeps them apart. Give it a clone, or "
                    f"tie the two by using the parameter {under} itself."
                )
        self._sharing = []
        for holder, key, follower in self._kept:
            holder[key] = follower

    def release(self) -> None:
        """Once the parameters are plain ones again."""
        for holder, key, follower in self._kept:
            places = holder.items() if isinstance(holder, dict) else enumerate(holder)
            if any(place == key and value is follower for place, value in places):
                holder[key] = follower.current()

    def _parameter_under(self, tensor: torch.Tensor) -> str | None:
        extent = _extent_of(tensor)
        if extent is None:
            return None
        for name, whole in self._by_storage.get(extent.storage, ()):
            original = self._originals[name]
            if original is not tensor and original.dtype == tensor.dtype and whole.covers(extent):
                return name
        return None


def _extent_of(tensor: torch.Tensor) -> _Extent | None:
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.numel():
        return None
    start = int(tensor.storage_offset())
    last = start + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    return _Extent(storage_id(tensor.untyped_storage()), start * tensor.itemsize, (last + 1) * tensor.itemsize)


def _follower(view: torch.Tensor, parameter: torch.Tensor) -> _Follower:
    follower = torch.empty(0).as_subclass(_Follower)
    follower.parameter = parameter
    offset = int(view.storage_offset() - parameter.storage_offset())
    follower.layout_in_parameter = view.shape, view.stride(), offset
    follower.carries_gradient = view.requires_grad
    return follower


def _attributes(model: nn.Module) -> Iterator[tuple[Any, Any, torch.Tensor]]:
    for module in model.modules():
        for key, value in vars(module).items():
            # torch's older spectral norm leaves such a view, and replaces it in each call.
            if key in MODULE_KEYS or f"{key}_orig" in parameter_table(module):
                continue
            if type(value) is torch.Tensor:
                yield vars(module), key, value
            elif type(value) in (list, dict):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                yield from ((value, place, item) for place, item in items if type(item) is torch.Tensor)
