"""Runs user code so that its error does not strand the other ranks: it is held until they next agree."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from zerotrain.errors import InputError, TrainingError
from zerotrain.runtime.faults import failure, watchdog
from zerotrain.runtime.faults.watch import Interrupt, Watch
from zerotrain.runtime.mesh import ranks

T = TypeVar("T")


class Stopped(BaseException):
    """All ranks raise this together after a stop signal, whose number it holds."""


class Halted(BaseException):
    """All ranks raise this together when one has an error, at a point where the run's state is whole."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def attempt(
    doing: str, work: Callable[..., T], *arguments: Any, dispensable: bool = False, patient: bool = False
) -> T | None:
    """What `work` returns, or None if it failed or stalled. Then the next `agree` raises.

    `dispensable` work is also left out, or broken off, once the job is going to stop.
    """
    watch = watchdog.current()
    watch.heartbeat(doing, patient)
    if dispensable and (watch.failing or watch.stop_signal):
        return None
    try:
        try:
            watch.dispensable = dispensable
            return work(*arguments)
        finally:
            watch.dispensable = None
    except Interrupt as interrupt:
        if interrupt.error:
            hold(interrupt.error)
    except Exception as error:
        hold(error)
    return None


def hold(error: Exception) -> None:
    """Keep `error` for the next `agree`, unless this rank holds an earlier one."""
    watch = watchdog.current()
    watch.alarmed_at = time.monotonic()
    watch.failing = True
    watch.error = watch.error or error


def agree(*votes: bool, may_stop: bool = True) -> list[bool]:
    """Whether any rank said yes to each. Raises Halted if any holds an error, or else Stopped after a signal."""
    watch = watchdog.current()
    failed, stop_signal, *outcome = ranks.vote(watch.error is not None, watch.stop_signal, *votes)
    if failed:
        raise Halted(_first_error(watch))
    if stop_signal and may_stop:
        raise Stopped(stop_signal)
    return [bool(yes) for yes in outcome]


@contextlib.contextmanager
def unwrapping_halts() -> Iterator[None]:
    """Raise the error itself, in place of Halted."""
    try:
        yield
        return
    except Halted as halt:
        error = halt.error
    raise error


def _first_error(watch: Watch) -> Exception:
    """A rank's own error as it is. The others get its words, since a launcher may end that rank before it prints."""
    own = watch.error
    watch.error = None
    watch.failing = False
    for_others = None
    if own:
        kind = InputError if isinstance(own, InputError) else TrainingError
        for_others = kind(failure.explain(own))
    first = next(error for error in ranks.all_gather_object(for_others) if error)
    return own or first
