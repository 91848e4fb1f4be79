"""The moving average of the weights. Each rank keeps, in fp32, the spans that it alone answers for."""

from collections.abc import Iterable, Mapping

import torch

from zerotrain.config.build import build
from zerotrain.config.schema import EmaConfig
from zerotrain.engine.backends.contract import Piece
from zerotrain.engine.sharding.storage import Storage
from zerotrain.errors import InputError
from zerotrain.torch_internals import foreach_lerp_


class Average:
    """A parameter that has no values here has never been updated, and so is its own average."""

    def __init__(self, config: EmaConfig, storage: Storage) -> None:
        self._storage = storage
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
        for name in names:
            if name not in self.values:
                self.values[name] = self._storage.keep(pieces[name], pieces[name].own_weight())

    def move(self, pieces: Mapping[str, Piece], decay: float) -> None:
        storage = self._storage
        moving = {name: values for name, values in self.values.items() if name in pieces and len(values)}
        for batch in storage.batches(moving):
            averages = [moving[name] for name in batch]
            weights = [storage.fetch(pieces[name].own_weight()) for name in batch]
            with storage.at_hand(averages):
                foreach_lerp_(averages, weights, 1 - decay)

    def swap(self, pieces: Mapping[str, Piece]) -> None:
        """Exchange the weights and the average. A second call undoes it exactly."""
        for name, average in self.values.items():
            if name not in pieces:
                continue
            piece = pieces[name]
            with self._storage.at_hand([piece.weight, average]):
                weight = piece.own_weight().clone()
                if piece.replicas is None:
                    piece.weight.copy_(average)
                else:
                    piece.replicas.join_shares(average, piece.weight)
                average.copy_(weight)
