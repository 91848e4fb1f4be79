"""Keeps a step's micro-batches, so that the step can be repeated once the counts of all of them are known."""

from typing import Any

import torch

from zerotrain.engine.weighting.shares import Share
from zerotrain.runtime import seeds
from zerotrain.tensors.batches import map_tensors
from zerotrain.torch_internals import version_of


class KeptBatch:
    """A micro-batch as it was given, and the random generators as they then were."""

    def __init__(self, batch: Any, share: Share) -> None:
        self.share = share
        self.rewind_generators = seeds.remember()
        self._versions: list[tuple[torch.Tensor, int]] = []
        self.batch = map_tensors(batch, self._note)

    def has_changed(self) -> bool:
        return any(version_of(tensor) != version for tensor, version in self._versions)

    def _note(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_inference():
            self._versions.append((tensor, version_of(tensor)))
        return tensor
