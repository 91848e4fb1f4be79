"""The built-in values of `data.sampler`."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from zerotrain.config.hints import Count
from zerotrain.errors import InputError
from zerotrain.protocols import has


class Described:
    """Takes one value for each sample from the config's `key`, or else from the data set's `method`."""

    key: str
    method: str

    def __init__(self, values: Any) -> None:
        self._given = values
        self._values = values

    def forget(self) -> None:
        """Ask the data set again, which may have changed."""
        self._values = self._given

    def values(self, dataset: Any) -> Any:
        if self._values is None:
            if not has(dataset, self.method):
                raise InputError(
                    f"data.sampler needs the {self.key} of the samples. Set data.sampler.{self.key}, or give "
                    f"data.train ({type(dataset).__name__}) a method {self.method}(index)."
                )
            self._values = [getattr(dataset, self.method)(index) for index in range(len(dataset))]
        if not hasattr(self._values, "__len__") or len(self._values) != len(dataset):
            raise InputError(
                f"data.sampler.{self.key} must be a list with an entry for each of {len(dataset):,} samples."
            )
        return self._values

    def numbers(self, dataset: Any) -> np.ndarray:
        problem = f"data.sampler: each of the {self.key} must be one finite number, and not negative."
        try:
            numbers = np.array(self.values(dataset), dtype=np.float64).reshape(len(dataset))
        except (TypeError, ValueError):
            raise InputError(problem) from None
        bad = np.flatnonzero(~np.isfinite(numbers) | (numbers < 0))
        if len(bad):
            raise InputError(f"{problem} That of sample {bad[0]} is {numbers[bad[0]]}.")
        return numbers


class Weighted(Described):
    """Draws `samples` samples in each epoch, by default as many as there are, in proportion to their weights."""

    key = "weights"
    method = "sample_weight"

    def __init__(self, weights: Any = None, samples: Count | None = None, replacement: bool = True) -> None:
        super().__init__(weights)
        self.samples = samples
        self.replacement = replacement

    def __call__(self, dataset: Any, epoch: int, seed: int) -> np.ndarray:
        weights = self.numbers(dataset)
        count = self.samples or len(dataset)
        usable = np.count_nonzero(weights)
        needed = 1 if self.replacement else count
        if usable < needed:
            raise InputError(f"data.sampler cannot draw {count:,} samples, since {usable:,} have a weight above 0.")
        rng = np.random.default_rng([seed, epoch])
        return rng.choice(len(weights), count, self.replacement, weights / weights.sum())


class ClassBalanced(Described):
    """Draws equally often from the samples that show each class (Zhu et al., 2019), and never one that shows none.

    An epoch has about one draw for each class of each sample, unless `samples` gives its length.
    """

    key = "classes"
    method = "sample_classes"

    def __init__(self, classes: Any = None, samples: Count | None = None) -> None:
        super().__init__(classes)
        self.samples = samples

    def __call__(self, dataset: Any, epoch: int, seed: int) -> np.ndarray:
        showing: dict[Hashable, list[int]] = defaultdict(list)
        for index, found in enumerate(self.values(dataset)):
            for name in _distinct(found):
                showing[name].append(index)
        if not showing:
            raise InputError("data.sampler balances the classes, and no sample of data.train shows any.")
        # A set of names has another order in each process.
        groups = sorted(showing.values())
        rng = np.random.default_rng([seed, epoch])
        total = self.samples or sum(map(len, groups))
        each = math.ceil(total / len(groups))
        # No sample of a class comes twice before all have come once.
        drawn = np.concatenate([np.resize(rng.permutation(group), each) for group in groups])
        return rng.permutation(drawn)[: self.samples]


class GroupedBySize(Described):
    """Each step takes samples of much the same size, so that little is padded.

    The shuffled samples are sorted in pools of `pool` steps, and the steps are shuffled again. An epoch's last step
    is filled with samples that the epoch has had.
    """

    key = "sizes"
    method = "sample_size"

    def __init__(self, batch_size: Count, sizes: Any = None, pool: Count = 50) -> None:
        super().__init__(sizes)
        self.batch_size = batch_size
        self.pool = pool

    def __call__(self, dataset: Any, epoch: int, seed: int) -> Sequence[int]:
        sizes = self.numbers(dataset)
        rng = np.random.default_rng([seed, epoch])
        filling = -len(sizes) % self.batch_size
        order = np.resize(rng.permutation(len(sizes)), len(sizes) + filling)
        pools = np.arange(len(order)) // (self.pool * self.batch_size)
        steps = order[np.lexsort((sizes[order], pools))].reshape(-1, self.batch_size)
        return rng.permutation(steps).ravel().tolist()


def _distinct(classes: Any) -> Iterable[Any]:
    """One sample's classes, which may be given as an array, a collection or a single name."""
    if hasattr(classes, "tolist"):
        classes = classes.tolist()
    if isinstance(classes, Iterable) and not isinstance(classes, str):
        return set(classes)
    return [classes]
