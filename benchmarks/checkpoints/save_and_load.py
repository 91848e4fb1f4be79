"""Time and extra memory to save a checkpoint, beside each engine's own save, and extra memory to load one."""

import functools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.command import configs_of, mebibytes, parser_for, print_table
from benchmarks.harness.launcher import TUNED, ZEROTRAIN, Launcher
from benchmarks.harness.peers.loop import train_peer
from zerotrain.bench.measure import Effort, with_steps
from zerotrain.cli import options
from zerotrain.config.schema import Config
from zerotrain.runtime.allocator import host_memory
from zerotrain.runtime.mesh import ranks
from zerotrain.training.job.job import Job


class Cost(NamedTuple):
    """`seconds_on_disk` goes on until the system has written all files through."""

    seconds: float
    seconds_on_disk: float
    extra_bytes: int


def cost_of(work: Callable[[], object]) -> Cost:
    os.sync()
    # This makes the system forget the peak so far.
    Path("/proc/self/clear_refs").write_text("5")
    ranks.barrier()
    before = host_memory.resident_bytes()
    started = time.perf_counter()
    work()
    ranks.barrier()
    returned = time.perf_counter()
    os.sync()
    extra = max(ranks.all_gather_object(host_memory.peak_resident_bytes() - before))
    return Cost(returned - started, time.perf_counter() - started, extra)


def cost_of_saving(save: Callable[[Path], None], folder: Path, repeats: int) -> Cost:
    """Median times and the most memory. The last save stays in `folder`."""
    costs = []
    for _ in range(repeats):
        if ranks.rank() == 0:
            shutil.rmtree(folder)
            folder.mkdir()
        costs.append(cost_of(functools.partial(save, folder)))
    seconds, on_disk, extra = zip(*costs, strict=True)
    return Cost(statistics.median(seconds), statistics.median(on_disk), max(extra))


def own_save(folder: Path, repeats: int, config: Config) -> Cost:
    peer, _ = train_peer(True, Effort(1, warmup=0), config)
    return cost_of_saving(peer.save, folder, repeats)


def save_and_load(folder: Path, repeats: int, config: Config) -> tuple[Cost, Cost]:
    job = Job(with_steps(config, 1))
    with job.batches() as batches:
        job.step(next(batches))

    def save(parent: Path) -> None:
        job.engine.save(parent / "saved")

    saving = cost_of_saving(save, folder, repeats)
    loading = cost_of(lambda: job.engine.load(folder / "saved"))
    return saving, loading


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, "gpt/100m", (2, 3), nproc=2)
    parser.add_argument("--repeats", type=options.count, default=3)
    arguments = parser.parse_args(argv)
    table = []
    with Launcher() as launcher, tempfile.TemporaryDirectory(prefix="zerotrain-") as folder:
        for config in configs_of(arguments):
            theirs = functools.partial(own_save, Path(folder), arguments.repeats)
            ours = functools.partial(save_and_load, Path(folder), arguments.repeats)
            own = launcher.run(TUNED, theirs, config, arguments.nproc)
            saving, loading = launcher.run(ZEROTRAIN, ours, config, arguments.nproc)
            times = [f"{value:.2f}" for value in (saving.seconds, own.seconds, own.seconds_on_disk)]
            memory = [mebibytes(cost.extra_bytes) for cost in (saving, loading, own)]
            ratio = f"{saving.seconds / own.seconds:.2f}"
            table.append([config.engine.backend, config.engine.zero, *times, ratio, *memory])
    seconds = ["Save, s", "Engine's own, s", "Own and sync, s", "Save / own"]
    print_table(["Backend", "Stage", *seconds, "Save, MiB", "Load, MiB", "Own save, MiB"], table)


if __name__ == "__main__":
    main()
