"""Starts local ranks, and tells which launcher started this process."""

import contextlib
import functools
import gc
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from zerotrain.errors import InputError
from zerotrain.runtime import console, signals
from zerotrain.runtime.mesh import slurm
from zerotrain.utils.importing import import_large

_GRACE_SECONDS = 10.0
_WORD_VARIABLE = "ZEROTRAIN_LAST_WORD"


def under_launcher() -> bool:
    slurm.adopt_task()
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def launcher_pid() -> int | None:
    """The parent, if it is torchrun or DeepSpeed's launcher. Any other may be a shell that is free to leave."""
    return os.getppid() if {"TORCHELASTIC_RUN_ID", "CROSS_RANK"} & set(os.environ) else None


def leave_note(text: str) -> None:
    """What `run_ranks` should add if it has to report that a rank was killed."""
    if path := os.environ.get(_WORD_VARIABLE):
        with contextlib.suppress(OSError):
            Path(path).write_text(f"\n{text}")


def launcher_commands() -> list[str]:
    """The programs among this process's ancestors, nearest first, if a launcher started it."""
    names = []
    for parent in psutil.Process().parents() if under_launcher() else ():
        try:
            words = parent.cmdline()[:3]
        except psutil.Error:
            continue
        names += [word.rpartition("/")[2] for word in words]
    return names


def share_cores(ranks_here: int | None = None) -> None:
    """Give each local rank its part of the cores, unless the user chose. Call it before importing torch.

    `ranks_here` is by default what the launcher says.
    """
    cores = len(os.sched_getaffinity(0))
    if ranks_here is None and under_launcher() and slurm.is_task():
        cores = slurm.cores_per_task(cores)
    else:
        cores //= ranks_here or int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores)))


def run_ranks(target: Callable[[], Any], count: int, preload: Sequence[str] = ()) -> int:
    """Run `target` in `count` fresh local ranks and return the job's exit status.

    Without a GPU the modules in `preload` are imported once and the ranks are forked, which saves each of them
    ten seconds. The caller must therefore not have computed with torch: OpenMP's threads do not survive a fork.
    """
    share_cores(count)
    from zerotrain.runtime import devices
    from zerotrain.runtime.launch import children

    if 0 < devices.count() < count:
        raise InputError(f"--nproc {count} needs {count} GPUs, and this machine shows {devices.count()}.")
    if not devices.on_gpu():
        with console.muted():
            for module in preload:
                import_large(module)
        # Each collection would otherwise walk the libraries' objects, and so copy their pages into every rank.
        gc.freeze()
    with tempfile.TemporaryDirectory(prefix="zerotrain-") as folder:
        sys.stdout.flush()
        processes = [
            children.start_child(functools.partial(_rank_main, target, i, count, folder), Path(folder, f"work{i}"))
            for i in range(count)
        ]
        heard: set[int] = set()
        with signals.handled(signals.STOP_SIGNALS, functools.partial(_forward, processes, heard)):
            status = _supervise(processes, heard, Path(folder, "word"))
    if status - 128 in heard:
        # The ranks were too young to answer the signal, so this process does.
        signal.raise_signal(status - 128)
    return status


def _rank_main(target: Callable[[], Any], rank: int, count: int, folder: str) -> None:
    from zerotrain.runtime.mesh.rendezvous import INIT_METHOD_VARIABLE

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ[INIT_METHOD_VARIABLE] = f"file://{folder}/store"
    os.environ[_WORD_VARIABLE] = f"{folder}/word"
    target()


def _forward(processes: Sequence[Any], heard: set[int], number: int, _frame: Any) -> None:
    heard.add(number)
    for process in processes:
        if process.is_alive():
            os.kill(process.pid, number)


def _supervise(processes: Sequence[Any], heard: set[int], word: Path) -> int:
    while any(p.is_alive() for p in processes) and not any(p.exitcode for p in processes):
        time.sleep(0.02)
    failed = [(rank, p.exitcode) for rank, p in enumerate(processes) if p.exitcode]
    killed = [(rank, signal.Signals(-code)) for rank, code in failed if code < 0]
    for rank, number in [(rank, number) for rank, number in killed if number not in heard][:1]:
        cause = " If memory ran out, `zerotrain plan` says what fits." if number == signal.SIGKILL else ""
        console.announce(
            f"error: rank {rank} was ended by {number.name}.{cause}{word.read_text() if word.exists() else ''}"
        )
    deadline = time.monotonic() + (0 if killed else _GRACE_SECONDS)
    for process in processes:
        while process.is_alive() and time.monotonic() < deadline:
            time.sleep(0.05)
        process.kill()
        process.join()
    if killed:
        return 128 + killed[0][1]
    return max((p.exitcode for p in processes if p.exitcode > 0), default=0)
