"""Buffers of one role and type, which are copied, compared and sent as one flat tensor."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from zerotrain.torch_internals import NormBase, buffer_table, foreach_copy_, non_persistent_buffers

_STATISTICS = ("running_mean", "running_var")
_COUNT = "num_batches_tracked"
# A norm's running statistics, its count of batches, any other buffer in the state_dict, one whose shape or type
# differs between the ranks, as a cache's may, and one outside the state_dict.
STATISTIC, COUNTER, SAVED, OWN, UNSAVED = range(5)
SHARED = (STATISTIC, COUNTER, SAVED)
CHECKED = (STATISTIC, SAVED, OWN)


class Slot(NamedTuple):
    """Where a buffer stands. A model may write into the tensor, give it other `data`, or put another in its place."""

    name: str
    module: nn.Module
    key: str
    tensor: torch.Tensor
    data: torch.Tensor

    def now(self) -> torch.Tensor:
        """What stands there, or the remembered tensor if that is now of another kind."""
        buffers = buffer_table(self.module)
        data = self.data
        # A scripted module's table has no `get`.
        found = buffers[self.key] if self.key in buffers else None  # noqa: SIM401
        alike = found is not None and (found.shape, found.dtype, found.device) == (data.shape, data.dtype, data.device)
        return found.data if found is not None and alike else data


class Group(NamedTuple):
    """Buffers of one role and type, and one flat copy of their values."""

    role: int
    slots: list[Slot]
    before: torch.Tensor

    def now(self) -> torch.Tensor:
        return joined(slot.now() for slot in self.slots)

    def parts(self, flat: torch.Tensor) -> list[torch.Tensor]:
        parts = flat.split([slot.data.numel() for slot in self.slots])
        return [part.view(slot.data.shape) for part, slot in zip(parts, self.slots, strict=True)]

    def write(self, flat: torch.Tensor) -> None:
        pairs = zip((slot.now() for slot in self.slots), self.parts(flat), strict=True)
        # An expanded tensor cannot be written, so the model has not changed it either.
        if writable := [(tensor, part) for tensor, part in pairs if tensor.is_contiguous() or 0 not in tensor.stride()]:
            targets, sources = map(list, zip(*writable, strict=True))
            if self.role in (STATISTIC, COUNTER):
                foreach_copy_(targets, sources)
            else:
                list(map(torch.Tensor.copy_, targets, sources))

    def differing(self, other: torch.Tensor) -> list[str]:
        now = self.now()
        if torch.equal(now.view(torch.uint8), other.view(torch.uint8)):
            return []
        pairs = zip(self.slots, self.parts(now), self.parts(other), strict=True)
        return [slot.name for slot, *both in pairs if not torch.equal(*(t.reshape(-1).view(torch.uint8) for t in both))]

    def spoilt(self, now: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
        """Whether a NaN is new. Masks and running extremes hold infinities on purpose, unlike a norm's statistics."""
        if self.role == STATISTIC:
            return (before.isfinite() & ~now.isfinite()).any()
        return (now.isnan() & ~before.isnan()).any()


def role_of(module: nn.Module, key: str) -> int:
    if key in non_persistent_buffers(module):
        return UNSAVED
    if isinstance(module, NormBase) and key in (*_STATISTICS, _COUNT):
        return COUNTER if key == _COUNT else STATISTIC
    return SAVED


def joined(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor if tensor.ndim == 1 else tensor.reshape(-1) for tensor in tensors])
