"""Runs a function in other processes, and brings its result or its error back."""

import ctypes
import functools
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from zerotrain.config import trust
from zerotrain.config.references import hide
from zerotrain.errors import InputError, TrainingError

T = TypeVar("T")

# Any other class may not pickle, or may not exist in the parent.
_SENT_AS_THEY_ARE = (InputError, TrainingError, KeyboardInterrupt, MemoryError)
_PR_SET_PDEATHSIG = 1
# The program of a new Python that runs what `_pickle_work` has written.
_RUN = "import pickle, sys; file = open(sys.argv[1], 'rb'); sys.path, sys.argv = pickle.load(file); pickle.load(file)()"


class ChildFailure(Exception):
    """`error` is the first that a child raised. It is None if none did, as when one was killed."""

    def __init__(self, status: int, error: BaseException | None) -> None:
        super().__init__(status, error)
        self.status = status
        self.error = error


def collect(start: Callable[[Callable[..., None]], int], work: Callable[..., T | None]) -> T:
    """What `work` returned in the process where that was not None.

    `start` runs the function that it is given in other processes, and returns their exit status.
    """
    with tempfile.TemporaryDirectory(prefix="zerotrain-") as name:
        folder = Path(name)
        status = start(functools.partial(_run_and_report, work, folder))
        if status != 0:
            raise ChildFailure(status, _read(folder / "error"))
        return _read(folder / "result")


def _run_and_report(work: Callable[..., object], folder: Path, *arguments: Any) -> None:
    try:
        result = work(*arguments)
        if result is not None:
            _write_once(folder / "result", result)
    except BaseException as error:
        _write_once(folder / "error", _portable(error))
        raise


def _portable(error: BaseException) -> BaseException:
    for kind in _SENT_AS_THEY_ARE:
        if isinstance(error, kind):
            return kind(str(error))
    stand_in = RuntimeError(hide(f"{type(error).__name__}: {error}"))
    stand_in.add_note("It was raised in a child process.\n" + hide("".join(traceback.format_exception(error))))
    return stand_in


def _write_once(path: Path, value: object) -> None:
    """The first stays, since later errors only say that a rank was lost."""
    own = path.with_suffix(f".{os.getpid()}")
    own.write_bytes(pickle.dumps(value))
    if not path.exists():
        own.rename(path)


def _read(path: Path) -> Any:
    return pickle.loads(path.read_bytes()) if path.exists() else None


def call(work: Callable[[], T]) -> T:
    """What `work` returns in a child. Raises `ChildFailure`, and the child prints nothing of that error."""
    return collect(_run_to_its_end, work)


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
        _pickle_work(functools.partial(_trusting, trust.vouched(), work), scratch)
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


def _pickle_work(work: Callable[[], Any], path: Path) -> None:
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
    if torch := sys.modules.get("torch"):
        # After a fork torch rebuilds its thread pool on first use, with no lock, and aborts if two threads meet there.
        torch.set_num_threads(torch.get_num_threads())
    work()
