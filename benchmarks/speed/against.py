"""Step time and peak memory of this checkout beside another one.

mkdir other && git archive COMMIT | tar -x -C other && python -m benchmarks.speed.against other

Both run `zerotrain train` at once and take their steps in turn, so a machine whose speed drifts slows both alike.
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
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

from benchmarks.harness import turns
from benchmarks.harness.launcher import mebibytes, parser_for, print_row, print_table
from zerotrain.cli import options

_HERE = Path(__file__).resolve().parents[2]


class Turn(NamedTuple):
    """`cpu` is the ranks' mean, and `peak` the most that any has held above idle so far."""

    wall: float
    cpu: float
    peak: int
    loss: float | None


class Side:
    """One checkout's run, which moves only when it is told to."""

    def __init__(self, checkout: Path, folder: Path, words: Sequence[str], nproc: int) -> None:
        self._checkout = checkout
        self._nproc = nproc
        self._log = folder / "log"
        self._lines: list[TextIO] = []
        self._cpu = 0.0
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address := str(folder / "turns"))
        self._listener.listen()
        shutil.copy(turns.__file__, folder)
        hook = ["hooks=[None]", "hooks.0.type=turns:Turns", f"hooks.0.address={address}"]
        command = [sys.executable, "-m", "zerotrain", "train", *words, *hook, "--nproc", str(nproc)]
        environment = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{folder}"}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, "--work-dir", folder / "run"], cwd=folder, env=environment, stdout=log, stderr=log
            )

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
        before = self._cpu
        self._cpu = statistics.mean(rank["cpu"] for rank in told)
        return Turn(wall, self._cpu - before, max(rank["peak"] for rank in told), told[0]["loss"])

    def _failure(self) -> SystemExit:
        self._process.wait()
        return SystemExit(f"The run of {self._checkout} failed:\n{self._log.read_text()}")


@contextlib.contextmanager
def started(runs: Sequence[tuple[Path, Sequence[str]]], nproc: int) -> Iterator[list[Side]]:
    with contextlib.ExitStack() as stack:
        sides = []
        for checkout, words in runs:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="zerotrain-")))
            sides.append(stack.enter_context(contextlib.closing(Side(checkout, folder, words, nproc))))
        for side in sides:
            side.await_start()
        yield sides


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The geometric mean of neighbouring steps' ratios, and twice its standard error."""
    logs = [math.log(mine / other) for mine, other in zip(ours, theirs, strict=True)]
    return f"{math.exp(statistics.mean(logs)):.3f} ± {2 * statistics.stdev(logs) / math.sqrt(len(logs)):.3f}"


def compare(arguments: argparse.Namespace, backend: str, zero: int) -> list[str]:
    steps = arguments.warmup + arguments.steps
    words = [arguments.config, "--backend", backend, "--zero", str(zero), "--steps", str(steps)]
    words += ["--cfg-options", *arguments.cfg_options]
    with started([(_HERE, [*words, *arguments.only_here]), (arguments.other, words)], arguments.nproc) as sides:
        taken: dict[Side, list[Turn]] = {side: [] for side in sides}
        for _ in range(steps + 1):
            for side in sides:
                taken[side].append(side.take_turn())
    ours, theirs = taken.values()
    walls = [[turn.wall for turn in run[arguments.warmup : -1]] for run in (ours, theirs)]
    cpus = [[turn.cpu for turn in run[arguments.warmup : -1]] for run in (ours, theirs)]
    return [
        *(f"{statistics.median(seconds) * 1e3:,.0f}" for seconds in walls),
        ratio(*walls),
        ratio(*cpus),
        mebibytes(ours[-1].peak),
        mebibytes(theirs[-1].peak),
        f"{ours[-1].peak / theirs[-1].peak:.3f}",
        f"{abs((ours[-2].loss or math.nan) - (theirs[-2].loss or math.nan)):.0e}",
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, "gpt/25m", (0, 1, 2, 3), nproc=2)
    parser.add_argument("other", type=lambda text: Path(text).resolve(), help="the other checkout's folder")
    parser.add_argument("--only-here", nargs="+", default=[], metavar="KEY=VALUE", help="keys for this side alone")
    parser.add_argument("--steps", type=options.count, default=20)
    parser.add_argument("--warmup", type=options.count, default=2)
    arguments = parser.parse_args(argv)
    # Python would find the installed package in its place, and this checkout would meet itself.
    if not (arguments.other / "zerotrain" / "__main__.py").is_file():
        parser.error(f"{arguments.other} is not a checkout of zerotrain.")
    if arguments.steps < 2:
        parser.error("--steps must be 2 or more, to tell the noise.")
    times = ["Step, ms", "Other", "Ratio", "Ratio of CPU time"]
    print_table(["Backend", "Stage", *times, "Peak, MiB", "Other", "Ratio", "Gap in the last loss"], [])
    for backend in arguments.backend:
        for zero in arguments.zero:
            print_row([backend, zero, *compare(arguments, backend, zero)])


if __name__ == "__main__":
    main()
