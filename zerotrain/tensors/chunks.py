"""How much an operator takes on at a time."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

# Values in a chunk's widest tensor. A CPU wants a chunk in its cache, and a GPU wants few launches.
CPU_CHUNK = 2**19
GPU_CHUNK = 2**24
# A matrix product of fewer rows spends its time on reading the weights.
FEWEST_ROWS = 1024
# The positions that a module of `engine.tile` takes at a time, over all samples.
CPU_TILE = 1024
GPU_TILE = 4096

_listeners: list[Callable[[float], Any]] = []


def rows_per_chunk(width: int, device: torch.device, fewest: int | None = None) -> int:
    values = CPU_CHUNK if device.type == "cpu" else GPU_CHUNK
    return max(values // width, min(fewest or FEWEST_ROWS, FEWEST_ROWS))


def rows_per_tile(device: torch.device) -> int:
    return CPU_TILE if device.type == "cpu" else GPU_TILE


def batches(numels: Iterable[tuple[str, int]], limit: int) -> Iterator[list[str]]:
    """Names in their order, with at most `limit` weights at a time unless one tensor has more."""
    batch = list[str]()
    room = limit
    for name, numel in numels:
        if batch and numel > room:
            yield batch
            batch = []
            room = limit
        batch.append(name)
        room -= numel
    if batch:
        yield batch


@contextlib.contextmanager
def one_chunk(rows: int, most: int) -> Iterator[None]:
    """Tells the planner that what is made and freed in here has `rows` rows, and at any batch size `most`."""
    with contextlib.ExitStack() as stack:
        for listener in _listeners:
            stack.enter_context(listener(most / max(rows, 1)))
        yield


@contextlib.contextmanager
def told(listener: Callable[[float], Any]) -> Iterator[None]:
    """Each chunk is made inside the context `listener(room)`, where `room` is how many times larger it could be."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
