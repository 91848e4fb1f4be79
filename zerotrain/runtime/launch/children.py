"""Starts a function in a process of its own."""

import ctypes
import functools
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from zerotrain.config import trust
from zerotrain.errors import InputError
from zerotrain.runtime.launch import answers

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1
_RUN = "import pickle, sys; file = open(sys.argv[1], 'rb'); sys.path, sys.argv = pickle.load(file); pickle.load(file)()"


def call(work: Callable[[], T]) -> T:
    """What `work` returns in a child. Raises `answers.ChildFailure`, and the child prints nothing of that error."""
    return answers.collect(_run_to_its_end, work)


def _run_to_its_end(work: Callable[[], None]) -> int:
    with tempfile.TemporaryDirectory(prefix="zerotrain-") as folder:
        child = start_child(functools.partial(_without_traceback, work), Path(folder, "work"))
        try:
            child.join()
        finally:
            child.kill()
    return child.exitcode or 0


def _without_traceback(work: Callable[[], None]) -> None:
    try:
        work()
    except Exception:
        sys.exit(1)


def start_child(work: Callable[[], Any], scratch: Path) -> BaseProcess:
    """On a CPU the child is a fork. CUDA does not survive one, so on a GPU it is a new Python that reads `scratch`.

    multiprocessing's own spawn would run the user's script again, and takes no lambda or class from a config.
    """
    if _may_hold_cuda():
        _write(functools.partial(_trusting, trust.vouched(), work), scratch)
        work = functools.partial(os.execv, sys.executable, [sys.executable, "-P", "-c", _RUN, str(scratch)])
    child = multiprocessing.get_context("fork").Process(target=_main, args=(work, os.getpid()))
    child.start()
    return child


def _trusting(names: list[str], work: Callable[[], Any]) -> None:
    trust.vouch_for(names)
    work()


def _may_hold_cuda() -> bool:
    """Importing torch just to ask would fix its number of threads before the ranks' cores are shared out."""
    if "torch" not in sys.modules:
        return False
    from zerotrain.runtime import devices

    return devices.on_gpu()


def _write(work: Callable[[], Any], path: Path) -> None:
    with path.open("wb") as file:
        pickle.dump((sys.path, sys.argv), file)
        try:
            cloudpickle.dump(work, file)
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(
                f"On a GPU the config is sent to new processes, and something in it cannot be: {error}. "
                'Name that object as dict(type="module:callable"), so that each process builds its own.'
            ) from None


def die_with(parent: int) -> None:
    """Have the system kill this process when its parent ends, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _main(work: Callable[[], Any], parent: int) -> None:
    die_with(parent)
    work()
