"""Keeps the model's buffers equal across ranks, and clean of a skipped step."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from zerotrain.runtime import ranks


class Buffers:
    def __init__(self, model: nn.Module, synchronised: set[nn.Module]) -> None:
        self.model = model
        self.norms = [m for m in model.modules() if isinstance(m, _NormBase) and m.running_mean is not None]
        self.averaged = any(norm not in synchronised for norm in self.norms) and ranks.size() > 1
        self._before: list[torch.Tensor] = []

    def remember(self) -> None:
        """Note the running statistics as a step begins."""
        self._before = [torch.cat([tensor.view(-1) for tensor in group]) for group in self._groups() if group]

    def undo(self) -> None:
        for group, before in zip(self._groups(), self._before, strict=False):
            _spread(before, group)

    def average(self) -> None:
        """Give each rank the mean of all ranks' running statistics.

        Doing so at every step keeps them independent of when the run saves or evaluates. Averaging the change
        leaves frozen layers exact.
        """
        if self.averaged:
            statistics, before = self._groups()[0], self._before[0]
            change = ranks.total(torch.cat(statistics) - before)
            _spread(before + change / ranks.size(), statistics)

    def equalise(self) -> None:
        """Take rank 0's value of every other buffer: nothing says that a mean would make sense."""
        statistics = {id(tensor) for tensor in self._groups()[0]}
        for buffer in self.model.buffers():
            if id(buffer) not in statistics:
                ranks.copy_from_first(buffer)

    def _groups(self) -> list[list[torch.Tensor]]:
        kinds = [("running_mean", "running_var"), ("num_batches_tracked",)]
        return [[getattr(norm, name) for norm in self.norms for name in names] for names in kinds]


def _spread(flat: torch.Tensor, tensors: list[torch.Tensor]) -> None:
    parts = flat.split([tensor.numel() for tensor in tensors])
    torch._foreach_copy_([tensor.view(-1) for tensor in tensors], parts)
