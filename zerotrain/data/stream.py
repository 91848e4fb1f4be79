"""Which samples each step, rank and micro-batch takes."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from zerotrain.errors import InputError


class Draw(NamedTuple):
    """One use of one sample. Its augmentation depends on these two numbers and the seed."""

    epoch: int
    sample: int


@functools.lru_cache(maxsize=2)
def _shuffled(length: int, seed: int) -> torch.Tensor:
    # The order of torch's DistributedSampler and of mmengine's DefaultSampler.
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed))


@dataclass(frozen=True)
class SampleStream:
    """Each epoch's order laid end to end. A position is a count of samples from its start."""

    length: int
    batch_size: int
    seed: int = 0
    shuffle: bool = True
    ranks: int = 1
    accumulate: int = 1

    def __post_init__(self) -> None:
        if self.accumulate > self.batch_size // self.ranks:
            raise InputError(
                f"engine.accumulate={self.accumulate} is more than the {self.batch_size // self.ranks} samples that "
                f"each of {self.ranks} ranks takes per step. Lower it, or raise the batch size."
            )

    def draw(self, position: int) -> Draw:
        epoch, offset = divmod(position, self.length)
        return Draw(epoch, int(_shuffled(self.length, self.seed + epoch)[offset]) if self.shuffle else offset)

    def micro_batches(self, position: int, rank: int) -> list[list[Draw]]:
        """One rank's share of the step that starts at `position`."""
        share = self.batch_size // self.ranks
        cuts = [position + rank * share + share * i // self.accumulate for i in range(self.accumulate + 1)]
        return [[self.draw(i) for i in range(start, stop)] for start, stop in itertools.pairwise(cuts)]

    def follow(self, position: int, steps: int, rank: int) -> Iterator[list[Draw]]:
        """One rank's micro-batches for `steps` steps from `position`."""
        for step in range(steps):
            yield from self.micro_batches(position + step * self.batch_size, rank)

    def steps_for(self, epochs: int, position: int = 0) -> int:
        """Steps from `position` until `epochs` epochs are covered."""
        return max(0, -(-(epochs * self.length - position) // self.batch_size))
