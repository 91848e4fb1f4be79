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
from zerotrain.runtime.launch import children
from zerotrain.runtime.mesh import slurm
from zerotrain.utils.importing import import_large

_GRACE_SECONDS = 10.0
# As in a shell, the status of a job that a signal ended is this plus the signal's number.
_KILLED_STATUS = 128
# Names the file of `leave_note`.
_NOTE_VARIABLE = "ZEROTRAIN_NOTE_FILE"


def under_launcher() -> bool:
    slurm.adopt_task()
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def launcher_pid() -> int | None:
    """The parent, if it is torchrun or DeepSpeed's launcher. Any other may be a shell that is free to leave."""
    if "TORCHELASTIC_RUN_ID" in os.environ or "CROSS_RANK" in os.environ:
        return os.getppid()
    return None


def leave_note(text: str) -> None:
    """What `run_ranks` should add if it has to report that a rank was killed."""
    path = os.environ.get(_NOTE_VARIABLE)
    if path:
        with contextlib.suppress(OSError):
            Path(path).write_text(f"\n{text}")


def launcher_commands() -> list[str]:
    """The programs among this process's ancestors, nearest first, if a launcher started it."""
    if not under_launcher():
        return []
    names = []
    for parent in psutil.Process().parents():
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
        cores //= ranks_here or local_world_size()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores)))


def local_world_size() -> int:
    """As torchrun or DeepSpeed's launcher tells it."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def run_ranks(target: Callable[[], Any], count: int, preload: Sequence[str] = ()) -> int:
    """Run `target` in `count` fresh local ranks and return the job's exit status.

    Without a GPU the modules in `preload` are imported once and the ranks are forked, which saves each of them
    ten seconds. The caller must therefore not have computed with torch: OpenMP's threads do not survive a fork.
    """
    share_cores(count)
    # This imports torch, which reads its number of threads at that moment.
    from zerotrain.runtime import devices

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
        processes = []
        for rank in range(count):
            work = functools.partial(_rank_main, target, rank, count, folder)
            processes.append(children.start_child(work, Path(folder, f"work{rank}")))
        heard: set[int] = set()
        with signals.handled(signals.STOP_SIGNALS, functools.partial(_forward, processes, heard)):
            status = _supervise(processes, heard, Path(folder, "note"))
    if status - _KILLED_STATUS in heard:
        # The ranks were too young to answer the signal, so this process does.
        signal.raise_signal(status - _KILLED_STATUS)
    return status


def _rank_main(target: Callable[[], Any], rank: int, count: int, folder: str) -> None:
    from zerotrain.runtime.mesh.rendezvous import INIT_METHOD_VARIABLE

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ[INIT_METHOD_VARIABLE] = f"file://{folder}/store"
    os.environ[_NOTE_VARIABLE] = f"{folder}/note"
    target()


def _forward(processes: Sequence[Any], heard: set[int], number: int, _frame: Any) -> None:
    heard.add(number)
    for process in processes:
        if process.is_alive():
            os.kill(process.pid, number)


def _supervise(processes: Sequence[Any], heard: set[int], note: Path) -> int:
    """Wait until all ranks have ended or one has failed, end the others, and return the job's exit status."""
    while any(p.is_alive() for p in processes) and not any(p.exitcode for p in processes):
        time.sleep(0.02)
    failed = [(rank, p.exitcode) for rank, p in enumerate(processes) if p.exitcode]
    killed = [(rank, signal.Signals(-code)) for rank, code in failed if code < 0]
    for rank, number in killed:
        if number not in heard:
            _report_kill(rank, number, note)
            break
    deadline = time.monotonic() + (0 if killed else _GRACE_SECONDS)
    for process in processes:
        while process.is_alive() and time.monotonic() < deadline:
            time.sleep(0.05)
        process.kill()
        process.join()
    if killed:
        _, first_signal = killed[0]
        return _KILLED_STATUS + first_signal
    return max((p.exitcode for p in processes if p.exitcode > 0), default=0)


def _report_kill(rank: int, number: signal.Signals, note: Path) -> None:
    text = f"error: rank {rank} was ended by {number.name}."
    if number == signal.SIGKILL:
        text += " If memory ran out, `zerotrain plan` says what fits."
    if number == signal.SIGBUS:
        text += " That comes of a disk that fails, such as that of engine.offload_path, or of a full /dev/shm."
    if note.exists():
        text += note.read_text()
    console.announce(text)
