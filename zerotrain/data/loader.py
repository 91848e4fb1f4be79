"""Fetches what is asked for in loader workers or in the rank itself, with the same result."""

import contextlib
import functools
import itertools
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, Dataset

from zerotrain import torch_internals
from zerotrain.errors import InputError, TrainingError
from zerotrain.runtime import devices, signals
from zerotrain.runtime.launch import children
from zerotrain.tensors.batches import pinned

# How long a worker may take to end by itself.
_LEAVING_SECONDS = 1.0


class Fetches(Protocol):
    """Answers requests. `name` says what one asks for, in a message."""

    def fetch(self, request: Any, /) -> Any: ...

    def name(self, request: Any, /) -> str: ...


@contextlib.contextmanager
def load(fetcher: Fetches, requests: Iterable[Any], workers: int) -> Iterator[Iterator[Any]]:
    """The answers to `requests`, in order. Workers start with the first, and live as long as the context."""
    with contextlib.ExitStack() as cleanup:
        yield _answers(fetcher, requests, workers, cleanup)


def _answers(fetcher: Fetches, requests: Iterable[Any], workers: int, cleanup: contextlib.ExitStack) -> Iterator[Any]:
    ahead, awaited = itertools.tee(requests)
    loader = DataLoader(
        _Requests(fetcher),
        sampler=ahead,
        batch_size=None,
        collate_fn=_Loaded,
        num_workers=workers,
        pin_memory=devices.on_gpu(),
        worker_init_fn=functools.partial(_init_worker, os.getpid()),
        multiprocessing_context="fork" if workers else None,
        generator=torch.Generator(),
    )
    with signals.deferred():
        items: Any = iter(loader)
        if workers:
            cleanup.callback(_end_workers, items)
            torch_internals.stop_watching_workers(items)
    for request in awaited:
        try:
            item = next(items).item
        except Exception:
            cause = _why_a_worker_ended(items)
            if cause:
                raise TrainingError(
                    f"A loader worker ended with {cause} before it had delivered "
                    f"{fetcher.name(request)}. If memory ran out, lower data.workers."
                ) from None
            raise
        if isinstance(item, InputError):
            raise item
        yield item


def _why_a_worker_ended(items: Any) -> str | None:
    for worker in torch_internals.loader_workers(items):
        status = worker.exitcode
        if status:
            return signal.Signals(-status).name if status < 0 else f"exit status {status}"
    return None


class _Requests(Dataset[Any]):
    def __init__(self, fetcher: Fetches) -> None:
        self.fetcher = fetcher

    def __getitem__(self, request: Any) -> Any:
        try:
            return self.fetcher.fetch(request)
        except InputError as error:
            # Raised in a worker, it would come back wrapped in a traceback.
            return error


@dataclass
class _Loaded:
    """Keeps a batch from torch's own pinning, which turns tuples into lists and fails on expanded tensors."""

    item: Any

    def pin_memory(self) -> "_Loaded":
        return _Loaded(pinned(self.item))


def _init_worker(rank_pid: int, _worker: int) -> None:
    children.die_with(rank_pid)
    # A stop signal often goes to the whole process group, and a worker's death would turn that into an error.
    for number in signals.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _end_workers(items: Any) -> None:
    """torch asks them to leave, and then sends SIGTERM, which they ignore."""

    def kill() -> None:
        for worker in torch_internals.loader_workers(items):
            worker.kill()

    timer = threading.Timer(_LEAVING_SECONDS, kill)
    timer.start()
    try:
        torch_internals.shut_down_workers(items)
    finally:
        timer.cancel()
        kill()
