"""Runs one measurement in new processes, and brings back its result or the reason that it failed."""

import functools
import pickle
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from zerotrain import session
from zerotrain.config.schema import Config
from zerotrain.errors import InputError, TrainingError
from zerotrain.runtime import console, failure, ranks

T = TypeVar("T")

UNSUPPORTED, OUT_OF_MEMORY, FAILED = "unsupported", "out of memory", "failed"
_QUIET = session.Setup(stdout_is_reserved=True)


class CellFailure(Exception):
    def __init__(self, status: str, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason


def run_fresh(work: Callable[[Config], T], config: Config, nproc: int, log: Path, setup: session.Setup = _QUIET) -> T:
    """What `work` returns on rank 0. All that the ranks print is added to `log`."""
    with tempfile.TemporaryDirectory(prefix="zerotrain-") as name:
        folder = Path(name)
        try:
            with console.muted():
                status = session.run_on_new_ranks(functools.partial(_report, work, folder, log), config, nproc, setup)
        except InputError as error:
            raise CellFailure(UNSUPPORTED, str(error)) from None
        if status == 0:
            return _read(folder / "result")
        if status in (128 + signal.SIGTERM, 128 + signal.SIGINT):
            raise KeyboardInterrupt
        # The other ranks' errors only say that they lost this one.
        if status == 128 + signal.SIGKILL:
            raise CellFailure(OUT_OF_MEMORY, "A rank was killed, as the system does when memory runs out.")
        if (folder / "error").exists():
            raise _read(folder / "error")
        raise CellFailure(FAILED, f"A rank ended with status {status}. See {log}.")


def _report(work: Callable[[Config], Any], folder: Path, log: Path, config: Config) -> None:
    console.log_to(log)
    try:
        result = work(config)
    except BaseException as error:
        own = folder / f"error{ranks.rank()}"
        own.write_bytes(pickle.dumps(_classify(error, log)))
        if not (folder / "error").exists():
            own.rename(folder / "error")
        raise
    if ranks.rank() == 0:
        (folder / "result").write_bytes(pickle.dumps(result))


def _classify(error: BaseException, log: Path) -> BaseException:
    if isinstance(error, KeyboardInterrupt):
        return error
    text = str(error).strip().partition("\n")[0]
    if failure.is_out_of_memory(error):
        return CellFailure(OUT_OF_MEMORY, text)
    if isinstance(error, InputError | TrainingError):
        return CellFailure(FAILED, str(error))
    return CellFailure(FAILED, f"{type(error).__name__}: {text} (see {log})")


def _read(path: Path) -> Any:
    return pickle.loads(path.read_bytes())
