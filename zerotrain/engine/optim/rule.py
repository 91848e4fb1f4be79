"""What all rules have in common."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch

from zerotrain.checkpoint.hook_state import split_tensors
from zerotrain.checkpoint.snapshot import Slot
from zerotrain.engine.backends.contract import Piece

# In a record, {TENSOR: kind} stands for the slot of that kind.
TENSOR = "__tensor__"


class Update(NamedTuple):
    """One step, as this rank sees it. `factor` unscales and clips the gradients, and `earlier` steps came before."""

    pieces: Mapping[str, Piece]
    gradients: Mapping[str, torch.Tensor]
    factor: float
    earlier: int


class OptimizerState(NamedTuple):
    """What a rule keeps for one parameter. The tensors in `record` are references to `slots`."""

    record: dict[str, Any]
    slots: dict[str, Slot]


class StateSource(Protocol):
    """Where a rule's state comes from. All ranks read the same kinds in the same order, if only an empty span."""

    def optimizer(self, name: str) -> Any: ...

    def kinds(self, name: str) -> list[str]: ...

    def shape(self, name: str, kind: str) -> tuple[int, ...]: ...

    def read(self, name: str, kind: str, start: int, stop: int) -> torch.Tensor: ...


class Rule(Protocol):
    """All ranks call these, with the same names."""

    def update(self, names: list[str], update: Update) -> None: ...

    def states(self, pieces: Mapping[str, Piece]) -> dict[str, OptimizerState]: ...

    def load(self, name: str, piece: Piece, saved: StateSource) -> None: ...

    def prune(self, name: str, piece: Piece, alive: torch.Tensor) -> None:
        """Forget the weights that the whole mask `alive` leaves out."""

    def clear(self) -> None: ...


def whole_state(state: dict[str, Any]) -> OptimizerState:
    tensors: dict[str, torch.Tensor] = {}
    record = split_tensors(state, tensors, "optimizer")
    return OptimizerState(
        record, {kind: Slot(tuple(tensor.shape), 0, tensor.reshape(-1)) for kind, tensor in tensors.items()}
    )
