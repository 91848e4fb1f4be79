"""mmengine's own sampler and batch sampler give each epoch's order."""

import functools
import itertools
import logging
import numbers
from typing import Any

from mmengine.registry import DATA_SAMPLERS
from torch.utils.data import BatchSampler

from zerotrain.errors import InputError
from zerotrain.integrations.mmengine.library import as_one_rank, building
from zerotrain.integrations.mmengine.portable import unpack
from zerotrain.integrations.mmengine.section import type_name
from zerotrain.runtime import seeds

log = logging.getLogger(__name__)

_PLAIN = ("DefaultSampler", "InfiniteSampler")


class MMEngineSampler:
    """A `data.sampler` with the order of a Runner on one rank, whose `counts` batches make up a step of all ranks."""

    def __init__(
        self,
        sampler: dict[str, Any],
        batch_size: int,
        batch_sampler: dict[str, Any] | None = None,
        drop_last: bool = False,
        counts: int = 1,
        scope: str = "mmengine",
        imports: Any = None,
    ) -> None:
        self._configs = (sampler, batch_sampler)
        self._library = (scope, imports)
        self._drop_last = drop_last
        self._size = batch_size if batch_size % counts else batch_size // counts
        self._made_for: tuple[Any, int] | None = None

    def __call__(self, dataset: Any, epoch: int, seed: int) -> list[int]:
        with as_one_rank(), seeds.state_kept(gpu=False):
            if self._made_for != (dataset, seed) or (self._endless and epoch < self._next):
                self._start(dataset, seed)
            if not self._endless:
                return self._order(self._of_finite(epoch, seed))
            while True:
                seeds.seed_host(seeds.derive("sampler", seed, self._next))
                batches_per_epoch = -(-len(dataset) // self._size)
                batches = list(itertools.islice(self._endless, batches_per_epoch))
                self._next += 1
                if self._next > epoch:
                    return self._order(batches)

    def _start(self, dataset: Any, seed: int) -> None:
        if self._made_for != (dataset, seed):
            self._sizes = _Sizes(dataset.dataset)
            self._warned = False
        self._made_for = (dataset, seed)
        self._next = 0
        sampler, batches = self._build(dataset, seed)
        is_endless = any(True for _ in itertools.islice(sampler, len(sampler), len(sampler) + 1))
        if is_endless:
            # It has gone on by that look at it.
            sampler, batches = self._build(dataset, seed)
        self._sampler = sampler
        self._batches = batches
        self._endless = iter(self._batches) if is_endless else None

    def _build(self, dataset: Any, seed: int) -> tuple[Any, Any]:
        config, batching = unpack(list(self._configs))
        seeds.seed_host(seed)
        with building("train_dataloader.sampler", *self._library):
            sampler = DATA_SAMPLERS.build(config, default_args={"dataset": dataset.dataset, "seed": seed})
        if batching is None:
            return sampler, BatchSampler(sampler, self._size, self._drop_last)
        if type_name(batching["type"]) == "AspectRatioBatchSampler" and type_name(config["type"]) in _PLAIN:
            sampler.dataset = self._sizes
        with building("train_dataloader.batch_sampler", *self._library):
            return sampler, DATA_SAMPLERS.build(batching, default_args={"sampler": sampler, "batch_size": self._size})

    def _of_finite(self, epoch: int, seed: int) -> list[list[int]]:
        seeds.seed_host(seeds.derive("sampler", seed, epoch))
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)
        return list(self._batches)

    def _order(self, batches: list[list[Any]]) -> list[int]:
        """A short batch is filled up, since it would shift all those that follow it."""
        if not batches:
            raise InputError(f"train_dataloader gives no whole batch of {self._size}. Lower the batch size.")
        first = batches[0]
        order = list[int]()
        if not isinstance(first[0], numbers.Integral):
            raise InputError(f"train_dataloader.sampler gives {first[0]!r}, and zerotrain takes a sample's number.")
        for batch in batches:
            if len(batch) > self._size:
                raise InputError(f"train_dataloader.batch_sampler gives {len(batch)} samples for {self._size}.")
            if len(batch) < self._size and not self._warned:
                log.warning(f"train_dataloader has a batch of {len(batch)}, which the epoch's first samples fill up.")
                self._warned = True
            filled = itertools.chain(batch, itertools.cycle(first))
            order += map(int, itertools.islice(filled, self._size))
        return order


class _Sizes:
    """All that AspectRatioBatchSampler asks of a data set, which would copy a sample's annotations for each answer."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.get_data_info = functools.cache(self._size)

    def __len__(self) -> int:
        return len(self._dataset)

    def _size(self, index: int) -> dict[str, int]:
        info = self._dataset.get_data_info(index)
        return {key: info[key] for key in ("width", "height")}
