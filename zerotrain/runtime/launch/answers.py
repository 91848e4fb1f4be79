"""The one way for a result, or an error, to come back from other processes."""

import functools
import os
import pickle
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from zerotrain.config.references import hide
from zerotrain.errors import InputError, TrainingError

T = TypeVar("T")

# Any other class may not pickle, or may not exist in the parent.
_SENT_AS_THEY_ARE = (InputError, TrainingError, KeyboardInterrupt, MemoryError)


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
        if status := start(functools.partial(_answer, work, folder)):
            raise ChildFailure(status, _read(folder / "error"))
        return _read(folder / "result")


def _answer(work: Callable[..., object], folder: Path, *arguments: Any) -> None:
    try:
        if (result := work(*arguments)) is not None:
            _write(folder / "result", result)
    except BaseException as error:
        _write(folder / "error", _portable(error))
        raise


def _portable(error: BaseException) -> BaseException:
    for kind in _SENT_AS_THEY_ARE:
        if isinstance(error, kind):
            return kind(str(error))
    stand_in = RuntimeError(hide(f"{type(error).__name__}: {error}"))
    stand_in.add_note("It was raised in a child process.\n" + hide("".join(traceback.format_exception(error))))
    return stand_in


def _write(path: Path, value: object) -> None:
    """The first stays, since later errors only say that a rank was lost."""
    own = path.with_suffix(f".{os.getpid()}")
    own.write_bytes(pickle.dumps(value))
    if not path.exists():
        own.rename(path)


def _read(path: Path) -> Any:
    return pickle.loads(path.read_bytes()) if path.exists() else None
