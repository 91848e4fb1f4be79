"""The signals that stop a run. This imports no torch, so a command can answer them from its first moment."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
# How the watchdog breaks into the main thread.
NUDGE = signal.SIGRTMIN + 1


class _ReplacedHandlers:
    """The handlers that `handled` has replaced and not yet restored, the innermost last."""

    def __init__(self) -> None:
        self._stack: list[dict[int, Any]] = []

    def add(self, handlers: dict[int, Any]) -> None:
        self._stack.append(handlers)

    def restore(self, handlers: dict[int, Any]) -> None:
        self._stack[:] = [other for other in self._stack if other is not handlers]
        _install(handlers)

    def restore_all_after_fork(self) -> None:
        """A pool in a user's metric ends its processes with SIGTERM. They must end, and the run must not hear of it."""
        if self._stack:
            signal.set_wakeup_fd(-1)
        while self._stack:
            _install(self._stack.pop())


_replaced = _ReplacedHandlers()
os.register_at_fork(after_in_child=_replaced.restore_all_after_fork)


@contextlib.contextmanager
def handled(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Only the main thread can take signals, so on any other this does nothing."""
    previous = {}
    if on_main_thread():
        previous = {number: signal.signal(number, handler) for number in numbers}
    _replaced.add(previous)
    try:
        yield
    finally:
        _replaced.restore(previous)


def _install(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Hold all these signals back from this thread, and from the processes that it starts."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [*STOP_SIGNALS, NUDGE])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def say_nothing_lost(number: int, terminal: TextIO) -> None:
    with contextlib.suppress(OSError):
        if os.environ.get("RANK", "0") == "0":
            name = signal.Signals(number).name
            print(f"{name}: stopped. No step was under way, so nothing is lost.", file=terminal, flush=True)


@contextlib.contextmanager
def exiting_cleanly() -> Iterator[None]:
    """For the time before there are ranks that could agree on anything."""
    # Imports run with the standard output muted.
    with os.fdopen(os.dup(1), "w") as terminal:

        def leave(number: int, _frame: Any) -> None:
            say_nothing_lost(number, terminal)
            os._exit(0)

        with handled(STOP_SIGNALS, leave):
            yield
