"""The moving average of the weights. Each rank keeps, in fp32, the runs that it alone answers for."""

from collections.abc import Iterable, Mapping

import torch

from zerotrain.engines.contract import Piece
from zerotrain.runtime import ranks


class Average:
    """A parameter that has no run here has never been updated, and so is its own average."""

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.runs: dict[str, torch.Tensor] = {}

    def begin(self, names: Iterable[str], pieces: Mapping[str, Piece]) -> None:
        """Before these weights are updated."""
        self.runs |= {name: pieces[name].own_weight().clone() for name in names if name not in self.runs}

    def move(self, pieces: Mapping[str, Piece]) -> None:
        if self.runs:
            weights = [pieces[name].own_weight() for name in self.runs]
            torch._foreach_lerp_(list(self.runs.values()), weights, 1 - self.decay)

    def swap(self, pieces: Mapping[str, Piece]) -> None:
        """Exchange the weights and the average. A second call undoes it exactly."""
        for name, average in self.runs.items():
            piece, weight = pieces[name], pieces[name].own_weight().clone()
            if piece.replicated:
                ranks.join_shares(average, piece.weight)
            else:
                piece.weight.copy_(average)
            average.copy_(weight)
