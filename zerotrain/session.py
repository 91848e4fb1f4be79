"""Runs a command's work on all ranks: under a launcher, on ranks started here, or in this process alone."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Sequence

from zerotrain.config.references import hide
from zerotrain.config.resolving import with_engine
from zerotrain.config.schema import Config
from zerotrain.engines import support
from zerotrain.errors import InputError
from zerotrain.runtime import console, host_memory, launching

Work = Callable[[Config], object]


def run_on_ranks(
    work: Work, config: Config, nproc: int | None, stdout_is_reserved: bool = False, stop_on: Sequence[int] = ()
) -> int:
    """Return the exit status. `stop_on` are the signals that `work` takes as a request to stop."""
    if nproc and launching.under_launcher():
        raise InputError("--nproc starts ranks, and a launcher has already done so. Leave out one of the two.")
    if (nproc or 1) > 1:
        return run_on_new_ranks(work, config, nproc or 1, stdout_is_reserved, stop_on)
    support.check(config.engine, config.optimizer)
    host_memory.prefer_huge_pages()
    launching.share_cores()
    _rank_main(work, config, stdout_is_reserved, stop_on)
    return 0


def run_on_new_ranks(
    work: Work, config: Config, nproc: int, stdout_is_reserved: bool = False, stop_on: Sequence[int] = ()
) -> int:
    """Like `run_on_ranks`, but always in fresh processes, so it can be called again."""
    support.check(config.engine, config.optimizer)
    host_memory.prefer_huge_pages()
    # Any optimizer imports torch._dynamo when it is made.
    preload = ["zerotrain.training.start", "torch._dynamo", support.adapter_module(config.engine.backend)]
    return launching.run_ranks(functools.partial(_rank_main, work, config, stdout_is_reserved, stop_on), nproc, preload)


def report(error: Exception) -> int:
    """Show an error that came before the ranks joined, and return the exit status."""
    if launching.under_launcher() and os.environ["WORLD_SIZE"] != "1":
        from zerotrain.runtime import failure, ranks

        # Every rank has met it. They join so as to show it once, before the launcher ends them.
        console.capture()
        ranks.join(timeout_seconds=60)
        with failure.fail_together():
            raise error
    print(hide(f"error: {error}"), file=sys.stderr)
    return 2 if isinstance(error, InputError) else 1


def _rank_main(work: Work, config: Config, stdout_is_reserved: bool, stop_on: Sequence[int]) -> None:
    import torch

    from zerotrain.runtime import failure, ranks, watchdog

    console.show_messages()
    with watchdog.watching(config.engine.timeout, stop_on) if stop_on else contextlib.nullcontext():
        host_memory.tune_allocator(config.engine.allocator)
        ranks.join(config.engine.timeout)
        console.capture(stdout_is_reserved)
        with failure.fail_together():
            # Only the first host's processes descend from the launcher.
            work(with_engine(config, backend=ranks.broadcast_object(config.engine.backend)))
    torch.distributed.destroy_process_group()
