"""Runs zerotrain and its peers in turn, each in fresh ranks, under the same environment."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from benchmarks.harness.worker import Worker
from zerotrain import session
from zerotrain.config.schema import Config
from zerotrain.runtime.allocator import host_memory
from zerotrain.runtime.launch import launching

T = TypeVar("T")


class Side(NamedTuple):
    """Who trains. `allocator` tells whether the process sets its allocator as zerotrain does."""

    name: str
    bare: bool
    tuned: bool
    allocator: bool


ZEROTRAIN = Side("zerotrain", bare=False, tuned=True, allocator=True)
DEFAULT = Side("default", bare=True, tuned=False, allocator=False)
DEFAULT_WITH_ALLOCATOR = Side("default+allocator", bare=True, tuned=False, allocator=True)
TUNED = Side("tuned", bare=True, tuned=True, allocator=True)
TUNED_WITHOUT_ALLOCATOR = Side("tuned-allocator", bare=True, tuned=True, allocator=False)
SIDES = {side.name: side for side in (ZEROTRAIN, TUNED, DEFAULT, DEFAULT_WITH_ALLOCATOR, TUNED_WITHOUT_ALLOCATOR)}


class Launcher:
    """torch chooses huge pages once, at its first allocation. So there are two parents that ranks are forked from."""

    def __init__(self) -> None:
        self.log = Path(tempfile.gettempdir(), f"zerotrain-benchmark-{os.getpid()}-{time.time_ns()}.log")
        self._parents = {True: Worker(host_memory.prefer_huge_pages), False: Worker()}
        self._keep_log = False

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for parent in self._parents.values():
            parent.close()
        if kind is None and not self._keep_log:
            self.log.unlink(missing_ok=True)

    def run(
        self, side: Side, work: Callable[[Config], T], config: Config, nproc: int, timeout: float | None = None
    ) -> T:
        """What `work` returns on rank 0. Raises CellFailure, or TimeoutError."""
        launching.share_cores(nproc)
        try:
            return self._parents[side.allocator].call(_run, side, work, config, nproc, self.log, timeout=timeout)
        except Exception:
            # A failure names the log, and the caller may go on to other runs.
            self._keep_log = True
            raise


def _run(side: Side, work: Callable[[Config], T], config: Config, nproc: int, log: Path) -> T:
    from benchmarks.harness.peers.loop import peer_module
    from zerotrain.bench.isolation import run_isolated

    preload = [peer_module(config.engine.backend)] if side.bare else []
    return run_isolated(work, config, nproc, log, session.Setup(preload=preload, tunes_memory=side.allocator))
