"""A step's gradient shards in a file, for an engine that hands each one over as it is reduced."""

from collections.abc import Iterable

import torch

from zerotrain.runtime.disk.offload_file import OffloadFile


class StoredGradients:
    def __init__(self, file: OffloadFile) -> None:
        self._file = file
        # Each parameter keeps its place from step to step.
        self._homes: dict[str, torch.Tensor] = {}
        # The parameters whose homes hold a gradient of this step.
        self._filled = set[str]()

    def add(self, name: str, shard: torch.Tensor) -> None:
        """One micro-batch's part."""
        if name in self._filled:
            earlier = self._file.fetch(self._homes[name])
            shard = earlier.add_(shard.to(earlier.device))
        if name not in self._homes:
            self._homes[name] = self._file.empty(len(shard), shard.dtype)
        self._file.write(self._homes[name], shard)
        self._filled.add(name)

    def in_order(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """This step's, in the order in which the norm of gradients in memory is summed."""
        return {name: self._homes[name] for name in names if name in self._filled}

    def clear(self) -> None:
        self._filled.clear()
