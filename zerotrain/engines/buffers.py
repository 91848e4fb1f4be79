"""Keeps the model's buffers equal across ranks, and clean of a skipped step."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from zerotrain.runtime import ranks

_STATISTICS, _COUNT = ("running_mean", "running_var"), "num_batches_tracked"
# A norm's running statistics, its count of batches, any other buffer in the state_dict, and one outside it.
_STATISTIC, _COUNTER, _SAVED, _UNSAVED = range(4)


class _Slot(NamedTuple):
    """Where a buffer stands. A model may write into the tensor, give it other `data`, or put another in its place."""

    name: str
    module: nn.Module
    key: str
    tensor: torch.Tensor
    data: torch.Tensor

    def now(self) -> torch.Tensor:
        """What stands there, or the remembered tensor if that is now of another kind."""
        found, data = self.module._buffers.get(self.key), self.data
        alike = found is not None and (found.shape, found.dtype, found.device) == (data.shape, data.dtype, data.device)
        return found.data if found is not None and alike else data


class _Group(NamedTuple):
    """Buffers of one role and type, and one flat copy of their values."""

    role: int
    slots: list[_Slot]
    before: torch.Tensor

    def now(self) -> torch.Tensor:
        return _joined(slot.now() for slot in self.slots)

    def parts(self, flat: torch.Tensor) -> list[torch.Tensor]:
        parts = flat.split([slot.data.numel() for slot in self.slots])
        return [part.view(slot.data.shape) for part, slot in zip(parts, self.slots, strict=True)]

    def write(self, flat: torch.Tensor) -> None:
        pairs = zip((slot.now() for slot in self.slots), self.parts(flat), strict=True)
        # An expanded tensor cannot be written, so the model has not changed it either.
        if writable := [(tensor, part) for tensor, part in pairs if tensor.is_contiguous() or 0 not in tensor.stride()]:
            targets, sources = map(list, zip(*writable, strict=True))
            if self.role in (_STATISTIC, _COUNTER):
                torch._foreach_copy_(targets, sources)
            else:
                list(map(torch.Tensor.copy_, targets, sources))

    def spoilt(self, now: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
        """Whether a NaN is new. Masks and running extremes hold infinities on purpose, unlike a norm's statistics."""
        if self.role == _STATISTIC:
            return (before.isfinite() & ~now.isfinite()).any()
        return (now.isnan() & ~before.isnan()).any()


class Buffers:
    def __init__(self, model: nn.Module, synchronised: set[nn.Module]) -> None:
        self._modules = [(f"{name}." * bool(name), module) for name, module in model.named_modules()]
        norms = [module for _, module in self._modules if isinstance(module, _NormBase)]
        self._averaged = any(norm not in synchronised for norm in norms) and ranks.size() > 1
        self._groups: list[_Group] = []

    def remember(self) -> None:
        """Note all buffers as a step begins."""
        self._groups = []
        self._groups = self._snapshot()

    def inspect(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Flags on the device: that the step spoilt a saved buffer, and that it changed one which ranks must share."""
        spoilt, changed = [], []
        for group in (group for group in self._groups if group.role in (_STATISTIC, _SAVED)):
            now = group.now()
            if now.is_floating_point():
                spoilt.append(group.spoilt(now, group.before))
            if group.role == _SAVED and ranks.size() > 1:
                changed.append((now.view(torch.uint8) != group.before.view(torch.uint8)).any())
        return spoilt, changed

    def spoilt_names(self) -> list[str]:
        groups = [g for g in self._groups if g.role in (_STATISTIC, _SAVED) and g.before.is_floating_point()]
        slots = [(g, slot, before) for g in groups for slot, before in zip(g.slots, g.parts(g.before), strict=True)]
        return [slot.name for group, slot, before in slots if group.spoilt(slot.now(), before)]

    def undo(self) -> None:
        _restore(self._groups)

    def share(self, changed: bool) -> None:
        """After an update, give all ranks the same buffers. So it never matters when a run saves or evaluates.

        Running statistics take the ranks' mean change, which leaves frozen layers exact. Other buffers take rank 0's
        value, as under torch's DDP: nothing says that a mean would make sense.
        """
        if self._averaged and (norms := [group for group in self._groups if group.role in (_STATISTIC, _COUNTER)]):
            shares = {_STATISTIC: 1, _COUNTER: ranks.size() * (ranks.rank() == 0)}
            changes = ranks.all_reduce(torch.cat([(g.now() - g.before) * shares[g.role] for g in norms])) / ranks.size()
            for group, change in zip(norms, changes.split([len(g.before) for g in norms]), strict=True):
                group.write(group.before + change.to(group.before.dtype))
        _take_first(group for group in self._groups if changed and group.role == _SAVED)

    def equalise(self) -> None:
        """Take rank 0's value of every saved buffer, as a hook may have written on one rank."""
        if ranks.size() > 1:
            _take_first(group for group in self._snapshot() if group.role != _UNSAVED)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Inside, all ranks have rank 0's buffers. Afterwards each has its own again, whatever was done to them."""
        groups = self._snapshot()
        _take_first(group for group in groups if group.role != _UNSAVED and ranks.size() > 1)
        try:
            yield
        finally:
            _restore(groups)

    def _snapshot(self) -> list[_Group]:
        found = defaultdict(list)
        for prefix, module in self._modules:
            for key, tensor in module._buffers.items():
                if tensor is not None and tensor.layout is torch.strided and not tensor.is_quantized and tensor.numel():
                    slot = _Slot(prefix + key, module, key, tensor, tensor.data)
                    found[_role(module, key), tensor.dtype, tensor.device].append(slot)
        return [_Group(role, slots, _joined(slot.data for slot in slots)) for (role, _, _), slots in found.items()]


def _role(module: nn.Module, key: str) -> int:
    if key in module._non_persistent_buffers_set:
        return _UNSAVED
    if isinstance(module, _NormBase) and key in (*_STATISTICS, _COUNT):
        return _COUNTER if key == _COUNT else _STATISTIC
    return _SAVED


def _joined(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor if tensor.ndim == 1 else tensor.reshape(-1) for tensor in tensors])


def _take_first(groups: Iterable[_Group]) -> None:
    for group in groups:
        ranks.broadcast(flat := group.now())
        group.write(flat)


def _restore(groups: list[_Group]) -> None:
    for group in groups:
        # An unsaved buffer of a new shape is a cache, whose size the model has noted elsewhere.
        for slot in group.slots if group.role != _UNSAVED else ():
            slot.module._buffers[slot.key], slot.tensor.data = slot.tensor, slot.data
        group.write(group.before)
