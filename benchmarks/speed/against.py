"""Step time and peak memory of this checkout beside another one.

mkdir other && git archive COMMIT | tar -x -C other && python -m benchmarks.speed.against other

Both run `zerotrain train` at once and take their steps in turn, so a machine whose speed drifts slows both alike.
Only the command line and a hook reach into a checkout, so the two may keep their modules in different places.
Give this checkout's own path to see the noise, or with --only-here what a setting gains.
"""

import argparse
import contextlib
import json
import math
import os
import select
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TextIO

from benchmarks.harness import turns
from benchmarks.harness.command import mebibytes, paired_ratio, parser_for, print_row, print_table
from zerotrain.cli import options

_HERE = Path(__file__).resolve().parents[2]


class Turn(NamedTuple):
    """`cpu` and the bytes `read` from a disk are the ranks' means. `peak` is the most that any has held above idle."""

    wall: float
    cpu: float
    peak: int
    loss: float | None
    read: float


class SteppedRun:
    """One checkout's run, which moves only when it is told to."""

    def __init__(self, checkout: Path, folder: Path, words: Sequence[str], nproc: int, cgroup: Path | None) -> None:
        self._checkout = checkout
        self._nproc = nproc
        self._log = folder / "log"
        self._lines: list[TextIO] = []
        self._cpu = 0.0
        self._read = 0.0
        self._listener = socket.socket(socket.AF_UNIX)
        address = str(folder / "turns")
        self._listener.bind(address)
        self._listener.listen()
        shutil.copy(turns.__file__, folder)
        hook = ["hooks=[None]", "hooks.0.type=turns:Turns", f"hooks.0.address={address}"]
        command = [sys.executable, "-m", "zerotrain", "train", *words, *hook, "--nproc", str(nproc)]
        environment = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{folder}"}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, "--work-dir", folder / "run"], cwd=folder, env=environment, stdout=log, stderr=log
            )
        if cgroup:
            # The ranks start seconds later, and inherit it.
            (cgroup / "cgroup.procs").write_text(str(self._process.pid))

    def await_start(self) -> None:
        while len(self._lines) < self._nproc:
            if select.select([self._listener], [], [], 1)[0]:
                with self._listener.accept()[0] as connection:
                    self._lines.append(connection.makefile("rw"))
            elif self._process.poll() is not None:
                raise self._failure()
        self._listen(time.perf_counter())

    def take_turn(self) -> Turn:
        """A step, or after the last step the rest of the run."""
        started = time.perf_counter()
        for line in self._lines:
            print(file=line, flush=True)
        return self._listen(started)

    def close(self) -> None:
        # Killing the command ends its ranks too.
        self._process.kill()
        self._process.wait()
        self._listener.close()
        for line in self._lines:
            line.close()

    def _listen(self, started: float) -> Turn:
        texts = [line.readline() for line in self._lines]
        wall = time.perf_counter() - started
        if not all(texts):
            raise self._failure()
        told = [json.loads(text) for text in texts]
        cpu = statistics.mean(rank["cpu"] for rank in told) - self._cpu
        read = statistics.mean(rank["read"] for rank in told) - self._read
        self._cpu += cpu
        self._read += read
        return Turn(wall, cpu, max(rank["peak"] for rank in told), told[0]["loss"], read)

    def _failure(self) -> SystemExit:
        self._process.wait()
        return SystemExit(f"The run of {self._checkout} failed:\n{self._log.read_text()}")


@dataclass
class Side:
    """A checkout, the arguments of its `zerotrain train`, and what its runs have given so far.

    `steps` are the timed steps of all runs. The other lists have one entry for each run.
    """

    checkout: Path
    words: list[str]
    cgroup: Path | None = None
    steps: list[Turn] = field(default_factory=list)
    median_seconds: list[float] = field(default_factory=list)
    peaks: list[int] = field(default_factory=list)

    def add(self, turns: Sequence[Turn], warmup: int) -> None:
        """The last turn is the end of the run, with its save and its export. It counts for the peak alone."""
        timed = turns[warmup:-1]
        self.steps += timed
        self.median_seconds.append(statistics.median(turn.wall for turn in timed))
        self.peaks.append(turns[-1].peak)


def run_in_turn(sides: Sequence[Side], steps: int, nproc: int) -> list[list[Turn]]:
    """One run of each side, in new processes."""
    with contextlib.ExitStack() as stack:
        runs = []
        for side in sides:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="zerotrain-")))
            run = SteppedRun(side.checkout, folder, side.words, nproc, side.cgroup)
            stack.callback(run.close)
            runs.append(run)
        for run in runs:
            run.await_start()
        taken: list[list[Turn]] = [[] for _ in runs]
        for _ in range(steps + 1):
            for run, own in zip(runs, taken, strict=True):
                own.append(run.take_turn())
    return taken


def compare(arguments: argparse.Namespace, backend: str, zero: int) -> list[str]:
    steps = arguments.warmup + arguments.steps
    words = [arguments.config, "--backend", backend, "--zero", str(zero), "--steps", str(steps)]
    words += ["--cfg-options", *arguments.cfg_options]
    ours = Side(_HERE, [*words, *arguments.only_here], arguments.cgroup)
    theirs = Side(arguments.other, words)
    order = [ours, theirs]
    for _ in range(arguments.repeats):
        for side, taken in zip(order, run_in_turn(order, steps, arguments.nproc), strict=True):
            side.add(taken, arguments.warmup)
        # Neither side always goes first.
        order.reverse()
    loss_gap = abs((ours.steps[-1].loss or math.nan) - (theirs.steps[-1].loss or math.nan))
    return [
        _step_time(ours),
        _step_time(theirs),
        paired_ratio([turn.wall for turn in ours.steps], [turn.wall for turn in theirs.steps]),
        paired_ratio([turn.cpu for turn in ours.steps], [turn.cpu for turn in theirs.steps]),
        _peak(ours),
        _peak(theirs),
        f"{statistics.median(ours.peaks) / statistics.median(theirs.peaks):.3f}",
        f"{loss_gap:.0e}",
        mebibytes(statistics.median(turn.read for turn in ours.steps)),
    ]


def _step_time(side: Side) -> str:
    median = statistics.median(turn.wall for turn in side.steps)
    return f"{median * 1e3:,.0f}{_spread(side.median_seconds)}"


def _peak(side: Side) -> str:
    return mebibytes(statistics.median(side.peaks)) + _spread(side.peaks)


def _spread(by_run: Sequence[float]) -> str:
    """The range over the runs, as a share of their median."""
    if len(by_run) < 2:
        return ""
    return f" ({(max(by_run) - min(by_run)) / statistics.median(by_run):.1%})"


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, "gpt/25m", (0, 1, 2, 3), nproc=2)
    parser.add_argument("other", type=lambda text: Path(text).resolve(), help="the other checkout's folder")
    parser.add_argument("--only-here", nargs="+", default=[], metavar="KEY=VALUE", help="keys for this side alone")
    parser.add_argument("--cgroup", type=Path, metavar="DIR", help="a control group for this side, with a memory limit")
    parser.add_argument("--steps", type=options.count, default=20)
    parser.add_argument("--warmup", type=options.count, default=2)
    parser.add_argument("--repeats", type=options.count, default=1, help="runs of each side; 2 or more give a spread")
    arguments = parser.parse_args(argv)
    # Python would find the installed package in its place, and this checkout would meet itself.
    if not (arguments.other / "zerotrain" / "__main__.py").is_file():
        parser.error(f"{arguments.other} is not a checkout of zerotrain.")
    if arguments.steps < 2:
        parser.error("--steps must be 2 or more, to tell the noise.")
    times = ["Step, ms", "Other", "Ratio", "Ratio of CPU time"]
    peaks = ["Peak, MiB", "Other", "Ratio"]
    print_table(["Backend", "Stage", *times, *peaks, "Gap in the last loss", "Read in a step, MiB"], [])
    for backend in arguments.backend:
        for zero in arguments.zero:
            print_row([backend, zero, *compare(arguments, backend, zero)])


if __name__ == "__main__":
    main()
