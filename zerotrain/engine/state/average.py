"""The moving average of the weights. Each rank keeps, in fp32, the runs that it alone answers for."""

from collections.abc import Iterable, Mapping

import torch

from zerotrain.config.build import build
from zerotrain.config.schema import EmaConfig
from zerotrain.engine.backends.contract import Piece
from zerotrain.errors import InputError
from zerotrain.runtime.mesh import ranks
from zerotrain.torch_internals import foreach_lerp_


class Average:
    """A parameter that has no run here has never been updated, and so is its own average."""

    def __init__(self, config: EmaConfig) -> None:
        self.config = config
        self._schedule = build(config.schedule, "ema.schedule")
        if self._schedule is not None and not callable(self._schedule):
            raise InputError("ema.schedule must give a function from the number of updates to the decay.")
        self.values: dict[str, torch.Tensor] = {}

    def decay(self, updates: int) -> float:
        """The decay of the update that follows so many others."""
        decay = self.config.decay if self._schedule is None else self._schedule(updates)
        if not isinstance(decay, int | float) or not 0 <= decay <= 1:
            raise InputError(f"ema.schedule gave {decay!r} after {updates} updates. A decay is a number from 0 to 1.")
        return decay

    def begin(self, names: Iterable[str], pieces: Mapping[str, Piece]) -> None:
        """Before these weights are updated."""
        self.values |= {name: pieces[name].own_weight().clone() for name in names if name not in self.values}

    def move(self, pieces: Mapping[str, Piece], decay: float) -> None:
        if names := [name for name in self.values if name in pieces]:
            weights = [pieces[name].own_weight() for name in names]
            foreach_lerp_([self.values[name] for name in names], weights, 1 - decay)

    def swap(self, pieces: Mapping[str, Piece]) -> None:
        """Exchange the weights and the average. A second call undoes it exactly."""
        for name in (name for name in self.values if name in pieces):
            average = self.values[name]
            piece = pieces[name]
            weight = pieces[name].own_weight().clone()
            if piece.replicated:
                ranks.join_shares(average, piece.weight)
            else:
                piece.weight.copy_(average)
            average.copy_(weight)
