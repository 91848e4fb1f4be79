"""Runs one measurement in new processes, and brings back its result or the reason that it failed."""

import functools
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from zerotrain import session
from zerotrain.config.schema import Config
from zerotrain.errors import InputError, TrainingError
from zerotrain.runtime import console
from zerotrain.runtime.faults import failure
from zerotrain.runtime.launch.children import ChildFailure

T = TypeVar("T")

UNSUPPORTED = "unsupported"
OUT_OF_MEMORY = "out of memory"
FAILED = "failed"
_QUIET = session.Setup(stdout_is_reserved=True)


class CellFailure(Exception):
    def __init__(self, status: str, reason: str) -> None:
        super().__init__(status, reason)
        self.status = status
        self.reason = reason


def run_isolated(
    work: Callable[[Config], T], config: Config, nproc: int, log: Path, setup: session.Setup = _QUIET
) -> T:
    """What `work` returns on rank 0. All that the ranks print is added to `log`."""
    try:
        with console.muted():
            return session.call_on_new_ranks(functools.partial(_logged, work, log), config, nproc, setup)
    except InputError as error:
        raise CellFailure(UNSUPPORTED, str(error)) from None
    except ChildFailure as ending:
        raise _classify(ending.status, ending.error, log) from None


def _logged(work: Callable[[Config], T], log: Path, config: Config) -> T:
    console.log_to(log)
    return work(config)


def _classify(status: int, error: BaseException | None, log: Path) -> BaseException:
    if status in (128 + signal.SIGTERM, 128 + signal.SIGINT):
        return KeyboardInterrupt()
    # The other ranks' errors only say that they lost this one.
    if status == 128 + signal.SIGKILL:
        return CellFailure(OUT_OF_MEMORY, "A rank was killed, as the system does when memory runs out.")
    if error is None:
        return CellFailure(FAILED, f"A rank ended with status {status}. See {log}.")
    if isinstance(error, KeyboardInterrupt):
        return error
    text = str(error).strip().partition("\n")[0]
    if failure.is_out_of_memory(error):
        return CellFailure(OUT_OF_MEMORY, text)
    if isinstance(error, InputError | TrainingError):
        return CellFailure(FAILED, str(error))
    return CellFailure(FAILED, f"{text} (see {log})")
