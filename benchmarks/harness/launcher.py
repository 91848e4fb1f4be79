"""Runs zerotrain and its peers in turn, each in fresh ranks, under the same environment."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from benchmarks.harness.worker import Worker
from zerotrain import session
from zerotrain.cli import options
from zerotrain.config.read.files import find_config, read_config
from zerotrain.config.read.resolving import check_config, override, parse_overrides
from zerotrain.config.schema import Config
from zerotrain.engine.backends import support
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


class Arena:
    """torch chooses huge pages once, at its first allocation. So there are two parents that ranks are forked from."""

    def __init__(self) -> None:
        self.log = Path(tempfile.gettempdir(), f"zerotrain-benchmark-{os.getpid()}-{time.time_ns()}.log")
        self._parents = {True: Worker(host_memory.prefer_huge_pages), False: Worker()}
        self._keep_log = False

    def __enter__(self) -> "Arena":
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


def make_config(name: str, overrides: Mapping[str, Any], backend: str, zero: int) -> Config:
    values = read_config(find_config(name))
    return check_config(override(values, {**overrides, "engine.backend": backend, "engine.zero": zero}))


def parser_for(description: str | None, config: str, stages: Sequence[int], nproc: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--config", default=config, help=f"a GPT config ({config})")
    parser.add_argument("--cfg-options", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--backend", type=options.list_of(support.BACKENDS), default=support.BACKENDS)
    parser.add_argument("--zero", type=options.list_of(support.STAGES), default=stages)
    parser.add_argument("--nproc", type=options.count, default=nproc)
    return parser


def configs_of(arguments: argparse.Namespace) -> list[Config]:
    """A config for each backend and stage that was asked for."""
    overrides = parse_overrides(arguments.cfg_options)
    return [make_config(arguments.config, overrides, b, zero) for b in arguments.backend for zero in arguments.zero]


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """In Markdown, as the docs show it."""
    for row in (header, ["---"] * len(header), *rows):
        print_row(row)


def print_row(row: Sequence[object]) -> None:
    # One write, as threads may print rows.
    print("| " + " | ".join(map(str, row)) + " |\n", end="", flush=True)


def mebibytes(count: float) -> str:
    return f"{count / 2**20:,.0f}"
