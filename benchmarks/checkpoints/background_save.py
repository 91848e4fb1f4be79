"""How long training waits for a save, with and without checkpoint.background, in turn in the same ranks."""

import contextlib
import dataclasses
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.harness.command import configs_of, parser_for, print_table
from benchmarks.harness.launcher import ZEROTRAIN, Launcher
from zerotrain.bench.measure import with_steps
from zerotrain.cli import options
from zerotrain.config.schema import Config
from zerotrain.runtime.mesh import ranks
from zerotrain.training.hooks import Hooks, Run
from zerotrain.training.job.job import Job
from zerotrain.training.run.saver import Saver
from zerotrain.training.run.states import States
from zerotrain.training.run_folder.folder import RunFolder
from zerotrain.training.writers.reports import Reports


def seconds_of(work: Callable[[], object]) -> float:
    """Until the slowest rank is done."""
    ranks.barrier()
    started = time.perf_counter()
    work()
    ranks.barrier()
    return time.perf_counter() - started


def saver_for(job: Job, folder: RunFolder, background: bool) -> Saver:
    checkpoint = dataclasses.replace(job.config.checkpoint, background=background)
    job.config = dataclasses.replace(job.config, checkpoint=checkpoint)
    return Saver(job, States(job, Hooks([])), Run(job, folder.path), folder, Reports(job, folder), geometry={})


def measure(parent: Path, repeats: int, config: Config) -> dict[bool, list[tuple[float, float]]]:
    """By `background`, the seconds of each save and of the step after it."""
    # No old checkpoint is removed, since that would count against the blocking save alone.
    config = dataclasses.replace(config, checkpoint=dataclasses.replace(config.checkpoint, keep=2 * repeats))
    job = Job(with_steps(config, 2 * repeats + 1))
    times: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    with contextlib.closing(RunFolder(parent, may_hold_a_run=False)) as folder, job.batches() as batches:
        savers = {background: saver_for(job, folder, background) for background in times}
        job.step(next(batches))
        savers[True].poll()
        for _ in range(repeats):
            for background, saver in savers.items():
                saving = seconds_of(saver.save)
                stepping = seconds_of(lambda: job.step(next(batches)))
                times[background].append((saving, stepping))
                saver.wait()
    return times


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, "gpt/100m", (3,), nproc=2)
    parser.add_argument("--repeats", type=options.count, default=5)
    arguments = parser.parse_args(argv)
    table = []
    with Launcher() as launcher:
        for config in configs_of(arguments):
            with tempfile.TemporaryDirectory(prefix="zerotrain-") as folder:
                work = functools.partial(measure, Path(folder), arguments.repeats)
                times = launcher.run(ZEROTRAIN, work, config, arguments.nproc)
            blocking, step = map(statistics.median, zip(*times[False], strict=True))
            waiting, busy_step = map(statistics.median, zip(*times[True], strict=True))
            first_wait, _ = times[True][0]
            figures = [blocking, waiting, waiting / blocking, first_wait, step, busy_step]
            table.append([config.engine.backend, config.engine.zero, *(f"{value:.2f}" for value in figures)])
    saves = ["Blocking, s", "Background, s", "Ratio", "First background, s"]
    print_table(["Backend", "Stage", *saves, "Step, s", "Step beside a write, s"], table)


if __name__ == "__main__":
    main()
