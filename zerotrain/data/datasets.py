"""Tells a map-style data set from a stream, and does with either what is the same for both."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset

from zerotrain import protocols
from zerotrain.data.fetcher import Draw, Fetcher, MicroBatch
from zerotrain.data.loader import load
from zerotrain.data.padding import collate_with_padding
from zerotrain.data.source import Split
from zerotrain.data.streaming.reader import Reader, Step
from zerotrain.data.streaming.streams import adapter_for, check_repeatable
from zerotrain.errors import InputError


def is_stream(dataset: Any) -> bool:
    # torch's IterableDataset inherits a __getitem__ that only raises.
    lookup = getattr(type(dataset), "__getitem__", Dataset.__getitem__)
    return lookup is Dataset.__getitem__ or not hasattr(dataset, "__len__")


def check_dataset(dataset: Any, key: str) -> None:
    if isinstance(dataset, DataLoader):
        raise InputError(f"{key} is a DataLoader, and zerotrain makes the batches itself. Give its .dataset.")
    if isinstance(dataset, Mapping) and dataset and all(isinstance(name, str) for name in dataset):
        raise InputError(
            f"{key} is a {type(dataset).__name__} of {', '.join(list(dataset)[:5])}. Give one of its splits."
        )
    if is_stream(dataset) and not isinstance(dataset, Iterable):
        raise InputError(f"{key} must be a map-style data set, with __len__ and __getitem__, or have __iter__.")
    if not is_stream(dataset) and len(dataset) == 0:
        raise InputError(f"{key} has no samples.")
    protocol = protocols.Stream if is_stream(dataset) else protocols.Dataset
    protocols.refuse_near_misses(dataset, protocol, key)


class _Head(list[Any]):
    """The first samples of a stream, as a map-style data set."""

    collate: Any


def indexable(dataset: Any, key: str, seed: int, count: int) -> Any:
    """A map-style data set as it is, and of a stream the first `count` samples."""
    if not is_stream(dataset):
        return dataset
    with read_once(dataset, key, seed, Split(count), count, collates=False) as batches:
        head = _Head(sample for micro_batch, _ in batches for sample in micro_batch.batch)
    if not head:
        raise InputError(f"{key} has no samples.")
    head.collate = getattr(dataset, "collate", collate_with_padding)
    return head


@contextlib.contextmanager
def read_once(
    dataset: Any, key: str, seed: int, split: Split, count: int | None, workers: int = 0, collates: bool = True
) -> Iterator[Iterator[tuple[MicroBatch, int]]]:
    """One rank's batches of the first `count` samples or of all, each with a fingerprint on which the ranks must agree.

    A stream's `count` is rounded up to whole rounds. Unless it `collates`, its batches are lists of samples.
    """
    if is_stream(dataset):
        check_repeatable(dataset, key)
        rounds = None if count is None else -(-count // split.batch_size)
        reader = Reader(adapter_for(dataset, key), key, seed, split, steps=rounds, endless=False, collates=collates)
        with contextlib.closing(reader), load(reader, itertools.repeat(()), min(workers, 1)) as items:
            steps = (item for item in itertools.takewhile(bool, items) if isinstance(item, Step))
            yield ((micro_batch, step.fingerprint) for step in steps for micro_batch in step.micro_batches)
    else:
        count = min(count or len(dataset), len(dataset))
        requests = []
        for start in range(split.rank * split.share, count, split.batch_size):
            stop = min(start + split.share, count)
            requests.append([Draw(0, i) for i in range(start, stop)])
        with load(Fetcher(dataset, seed, key=key), requests, min(workers, len(requests))) as loaded:
            yield zip(loaded, itertools.repeat(0))
