"""Each epoch's order of a map-style data set. A position is a count of samples, with the epochs laid end to end."""

import bisect
import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler

from zerotrain.data.fetcher import Draw
from zerotrain.data.samplers import Described
from zerotrain.errors import InputError
from zerotrain.protocols import has
from zerotrain.runtime import seeds

# An epoch may have this many indices, or as many for each sample if that is more.
_MOST = 10**7
_MOST_PER_SAMPLE = 100
# More samples than a loader reads ahead.
_KEPT_SAMPLES = 2**20


@functools.lru_cache(maxsize=2)
def _shuffled(length: int, seed: int) -> torch.Tensor:
    # The order of torch's DistributedSampler and of mmengine's DefaultSampler.
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed))


class Epochs:
    """Each sample once. `length` is that of the first epoch."""

    def __init__(self, length: int, seed: int = 0, shuffle: bool = True) -> None:
        self.length = length
        self.seed = seed
        self.shuffle = shuffle
        # Where the epochs begin and end. All that come after them are taken to be as long as the last.
        self._starts = [0, length]

    def start(self, epoch: int) -> int:
        known = min(epoch, len(self._starts) - 1)
        return self._starts[known] + (epoch - known) * (self._starts[-1] - self._starts[-2])

    def at(self, position: int) -> int:
        later = max(0, position - self._starts[-1]) // (self._starts[-1] - self._starts[-2])
        return bisect.bisect_right(self._starts, position) - 1 + later

    def draw(self, position: int) -> Draw:
        epoch = self.at(position)
        offset = position - self.start(epoch)
        if not self.shuffle:
            return Draw(epoch, offset)
        length = self.start(epoch + 1) - self.start(epoch)
        return Draw(epoch, int(_shuffled(length, self.seed + epoch)[offset]))

    def revise(self, epoch: int, samples: int) -> None:
        """The data set is now as this epoch will read it, and has so many `samples`."""
        self._resize(epoch, samples)

    def _resize(self, epoch: int, length: int) -> None:
        if length != self.start(epoch + 1) - self.start(epoch):
            self._starts = [*map(self.start, range(epoch + 1)), self.start(epoch) + length]


class SampledEpochs(Epochs):
    """The orders that `sampler(dataset, epoch, seed)` gives. They may differ in length."""

    def __init__(self, sampler: Any, dataset: Any, seed: int) -> None:
        self.sampler = sampler
        self.dataset = dataset
        self.seed = seed
        self._starts = [0]
        self._orders: dict[int, np.ndarray] = {}
        self.length = self.start(1)

    def start(self, epoch: int) -> int:
        while len(self._starts) <= epoch:
            last = len(self._starts) - 1
            self._starts.append(self._starts[last] + len(self.order(last)))
        return self._starts[epoch]

    def at(self, position: int) -> int:
        while self._starts[-1] < position:
            self.start(len(self._starts))
        return bisect.bisect_right(self._starts, position) - 1

    def draw(self, position: int) -> Draw:
        epoch = self.at(position)
        sample, repeat = self.order(epoch)[position - self.start(epoch)].tolist()
        return Draw(epoch, sample, repeat)

    def order(self, epoch: int) -> np.ndarray:
        """A row for each draw: the index, and how often the epoch has had it before."""
        if epoch not in self._orders:
            order = _with_repeats(self._indices(epoch))
            self._orders[epoch] = order
            kept = 2 + _KEPT_SAMPLES // len(order)
            for old in list(self._orders)[:-kept]:
                del self._orders[old]
        return self._orders[epoch]

    def revise(self, epoch: int, samples: int) -> None:
        if isinstance(self.sampler, Described):
            self.sampler.forget()
        self._orders = {earlier: order for earlier, order in self._orders.items() if earlier < epoch}
        self._resize(epoch, len(self.order(epoch)))

    def check_repeatable(self) -> None:
        if not np.array_equal(self._indices(0), self.order(0)[:, 0]):
            raise InputError(
                "data.sampler gave two different orders for the same epoch and seed, so the ranks would disagree. "
                "Make its random generator from the two, as in numpy.random.default_rng([seed, epoch])."
            )

    def _indices(self, epoch: int) -> np.ndarray:
        return self._checked(lambda: self.sampler(self.dataset, epoch, self.seed), epoch)

    def _checked(self, sample: Callable[[], Iterable[Any]], epoch: int) -> np.ndarray:
        count = len(self.dataset)
        who = f"data.sampler, in epoch {epoch},"
        most = max(_MOST, _MOST_PER_SAMPLE * count)
        with seeds.state_kept(gpu=False):
            seeds.seed_host(seeds.derive("sampler", self.seed, epoch))
            given = sample()
            if not isinstance(given, Iterable):
                raise InputError(f"{who} gave {given!r}. It must return the indices.")
            items = given.tolist() if hasattr(given, "tolist") else list(itertools.islice(given, most + 1))
        if not 0 < len(items) <= most:
            how_many = f"over {most:,}" if items else "no"
            raise InputError(f"{who} gave {how_many} indices. Give those of one epoch.")
        try:
            indices = np.fromiter(map(operator.index, items), np.int64, len(items))
        except TypeError as error:
            raise InputError(f"{who} gave something other than whole numbers: {error}.") from None
        outside = indices[(indices < 0) | (indices >= count)]
        if len(outside):
            raise InputError(f"{who} gave the index {outside[0]}, and data.train has {count:,} samples.")
        return indices


class IteratedEpochs(SampledEpochs):
    """A torch Sampler may have its own generator. So it runs once for each epoch and in order, also on a resume."""

    def __init__(self, sampler: Any, dataset: Any, seed: int, batch_size: int) -> None:
        if type(sampler) is DistributedSampler:
            sampler = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
        if isinstance(sampler, BatchSampler) and sampler.batch_size != batch_size:
            raise InputError(f"data.sampler makes batches of {sampler.batch_size}. Set data.batch_size to the same.")
        if getattr(_inner(sampler), "num_replicas", 1) > 1:
            raise InputError(
                f"data.sampler ({type(sampler).__name__}) gives one rank's share, and zerotrain deals the samples out "
                "itself. Build it with num_replicas=1 and rank=0."
            )
        self._next = 0
        super().__init__(sampler, dataset, seed)

    def start(self, epoch: int) -> int:
        length = len(self.order(0)) if self._next == 0 else self.length
        return epoch * length

    def at(self, position: int) -> int:
        return position // self.length

    def order(self, epoch: int) -> np.ndarray:
        while self._next <= epoch:
            count = len(super().order(self._next))
            if self._next and count != self.length:
                raise InputError(
                    f"data.sampler gave {self.length:,} indices in epoch 0 and {count:,} in epoch {self._next}. For "
                    "epochs of different lengths, write it as a function sampler(dataset, epoch, seed)."
                )
            self._next += 1
        return self._orders[epoch]

    def revise(self, epoch: int, samples: int) -> None:
        self.order(epoch)

    def check_repeatable(self) -> None:
        """Asking again would change its later orders."""

    def _indices(self, epoch: int) -> np.ndarray:
        def sample() -> Iterable[Any]:
            for part in (self.sampler, _inner(self.sampler)):
                if has(part, "set_epoch"):
                    part.set_epoch(epoch)
            if isinstance(self.sampler, BatchSampler):
                return itertools.chain.from_iterable(self.sampler)
            return self.sampler

        return self._checked(sample, epoch)


def _inner(sampler: Any) -> Any:
    """The sampler that a BatchSampler wraps, or else the sampler itself."""
    return getattr(sampler, "sampler", sampler)


def _with_repeats(indices: np.ndarray) -> np.ndarray:
    by_index = np.argsort(indices, kind="stable")
    repeats = np.empty_like(indices)
    repeats[by_index] = np.arange(len(indices)) - np.searchsorted(indices[by_index], indices[by_index])
    return np.column_stack([indices, repeats])
