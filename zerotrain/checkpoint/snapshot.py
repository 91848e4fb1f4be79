"""What one rank gives to a checkpoint. It says nothing of the engine that held it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

# The kinds of slot that belong with the weights. Every other kind is a tensor of the optimizer's state.
WEIGHT = "weight"
MASK = "mask"
EMA = "ema"
WEIGHT_KINDS = (WEIGHT, MASK, EMA)


@dataclass(frozen=True)
class Entry:
    """One tensor of the model's state_dict. `aliases` are its other names, if it is tied."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    aliases: list[str]
    # The run has made it, or has given it another shape or type than the model is built with.
    changed: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Coded:
    """A span that is kept in a smaller form or in a file. It is made only in its turn, so that few exist at once."""

    length: int
    dtype: torch.dtype
    decode: Callable[[], torch.Tensor]

    def __len__(self) -> int:
        return self.length


@dataclass(frozen=True)
class Slot:
    """One tensor that is kept under an entry's name. `values` is this rank's span of it, flattened and maybe empty."""

    shape: tuple[int, ...]
    start: int
    values: torch.Tensor | Coded

    def tensor(self) -> torch.Tensor:
        return self.values.decode() if isinstance(self.values, Coded) else self.values


@dataclass(frozen=True)
class Counters:
    """The same on all ranks."""

    updates: int
    loss_scale: dict[str, Any] | None
    idle: str
    # The parameters whose flag has changed during the run, and how it stands now.
    requires_grad: dict[str, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    """The ranks' spans never overlap. A rank may lack a slot or a parameter's `optimizer` that another has."""

    entries: dict[str, Entry]
    # By name, and then by kind.
    slots: dict[str, dict[str, Slot]]
    # By name, the optimizer's state as `split_tensors` leaves it. The keys of its tensors are kinds of slot.
    optimizer: dict[str, Any]
    counters: Counters
