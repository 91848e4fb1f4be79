"""What the protection for data-dependent graphs costs a model whose graph is fixed, and that has no `sync_bn`."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch

from benchmarks.harness.command import configs_of, parser_for, print_table
from benchmarks.harness.launcher import ZEROTRAIN, Launcher
from zerotrain.bench.measure import Effort, measure_job
from zerotrain.config.schema import Config
from zerotrain.engine.gating import lockstep, passes
from zerotrain.runtime.mesh import ranks

_EFFORT = Effort(steps=8, warmup=2)


def seconds_per_step(config: Config) -> tuple[float, float, float]:
    """The step, the part of it in the protection, and that part on the rank that reached each check last.

    Every check is a meeting of the ranks. The early ones wait there, as they otherwise would in the next collective.
    """
    calls: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            started = time.perf_counter()
            result = function(*args)
            calls.append(time.perf_counter() - started)
            return result

        return call

    with (
        mock.patch.object(passes, "settle_order", timed(passes.settle_order)),
        mock.patch.object(lockstep.Lockstep, "_vote", timed(lockstep.Lockstep._vote)),
    ):
        step = statistics.mean(measure_job(_EFFORT, config).step_seconds)
    # Once a path is replayed, each micro-batch has one check.
    timed_calls = calls[-_EFFORT.steps * config.engine.accumulate :]
    by_rank = ranks.all_gather(torch.tensor(timed_calls)).view(ranks.size(), _EFFORT.steps, -1)
    return step, float(by_rank.mean(0).sum(1).mean()), float(by_rank.amin(0).sum(1).mean())


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parser_for(__doc__, "gpt/25m", (2, 3), nproc=2).parse_args(argv)
    table = []
    with Launcher() as launcher:
        for config in configs_of(arguments):
            step, *parts = launcher.run(ZEROTRAIN, seconds_per_step, config, arguments.nproc)
            shares = [f"{part * 1e3:.1f} ms, {part / step:.1%}" for part in parts]
            table.append([config.engine.backend, config.engine.zero, *shares])
    print_table(["Backend", "Stage", "With waiting for the other ranks", "On the last rank to arrive"], table)


if __name__ == "__main__":
    main()
