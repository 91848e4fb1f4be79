"""Turns SIGTERM, SIGUSR1 and Ctrl-C into a request to stop after the step."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from zerotrain.runtime.launching import STOP_SIGNALS

# Launchers pass on a Ctrl-C that the terminal has already sent to every rank.
_ECHO_SECONDS = 2.0


@dataclass
class StopRequest:
    number: int = 0
    at: float = 0.0

    def handle(self, number: int, _frame: Any) -> None:
        if not self.number:
            self.number, self.at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.at > _ECHO_SECONDS:
            raise KeyboardInterrupt


@contextlib.contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """A second Ctrl-C interrupts at once."""
    request = StopRequest()
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request.handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
