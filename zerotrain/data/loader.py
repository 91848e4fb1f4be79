"""Loads the micro-batches that a stream names, the same with any number of workers."""

import contextlib
import signal
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from zerotrain.config.checking import suggestion
from zerotrain.data.batches import pinned
from zerotrain.data.stream import Draw
from zerotrain.errors import InputError
from zerotrain.runtime import devices, seeds
from zerotrain.runtime.launching import STOP_SIGNALS


class MicroBatch(NamedTuple):
    batch: Any
    samples: list[int]


def check_dataset(dataset: Any, key: str) -> None:
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise InputError(f"{key} must be a map-style data set, with __len__ and __getitem__.")
    if len(dataset) == 0:
        raise InputError(f"{key} has no samples.")


class Fetcher(Dataset[Any]):
    """Reads and collates a list of draws. From epoch `off_from`, the augmentations in `off` are left out."""

    def __init__(self, dataset: Any, seed: int, off: Iterable[str] = (), off_from: int = 0) -> None:
        self.dataset, self.seed, self.off, self.off_from = dataset, seed, frozenset(off), off_from
        known = list(getattr(dataset, "augmentations", ()))
        for name in sorted(self.off.difference(known)):
            raise InputError(f'data.augmentations_off: data.train has no "{name}". {suggestion(name, known)}')

    def fetch(self, draws: list[Draw]) -> MicroBatch:
        samples = []
        with seeds.state_kept(gpu=False):
            for draw in draws:
                if self.off:
                    # The epoch comes with each request, so long-lived workers need no message.
                    self.dataset.augmentations_off = self.off if draw.epoch >= self.off_from else frozenset()
                seeds.seed_host(seeds.derive("sample", self.seed, *draw))
                samples.append(self.dataset[draw.sample])
            batch = getattr(self.dataset, "collate", default_collate)(samples)
        return MicroBatch(batch, [draw.sample for draw in draws])

    def __getitem__(self, draws: Any) -> MicroBatch | InputError:
        try:
            return self.fetch(draws)
        except InputError as error:
            # Raised in a worker, it would come back wrapped in a traceback.
            return error


def load(
    fetcher: Fetcher, requests: Iterable[list[Draw]], workers: int
) -> contextlib.AbstractContextManager[Iterator[MicroBatch]]:
    """The micro-batches for `requests`, in order. Workers read ahead, and live as long as the context."""
    return contextlib.closing(_micro_batches(fetcher, requests, workers))


def _micro_batches(fetcher: Fetcher, requests: Iterable[list[Draw]], workers: int) -> Generator[MicroBatch, None, None]:
    loader = DataLoader(
        fetcher,
        sampler=requests,
        batch_size=None,
        collate_fn=_Loaded,
        num_workers=workers,
        pin_memory=devices.on_gpu(),
        worker_init_fn=_ignore_stop_signals,
        multiprocessing_context="fork" if workers else None,
        generator=torch.Generator(),
    )
    items = iter(loader)
    try:
        for loaded in items:
            if isinstance(loaded.item, InputError):
                raise loaded.item
            yield loaded.item
    finally:
        # They ignore SIGTERM, so they must be told.
        if workers:
            items._shutdown_workers()  # type: ignore[attr-defined]


@dataclass
class _Loaded:
    """Keeps a batch from torch's own pinning, which turns tuples into lists and fails on expanded tensors."""

    item: Any

    def pin_memory(self) -> "_Loaded":
        return _Loaded(pinned(self.item))


def _ignore_stop_signals(_worker: int) -> None:
    """A stop signal often goes to the whole process group, and the rank still needs data to finish its step."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
