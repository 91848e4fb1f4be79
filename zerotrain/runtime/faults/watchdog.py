"""A thread that hears stop signals, and ends a job that stalls, whatever the main thread is waiting in."""

import contextlib
import faulthandler
import functools
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from zerotrain.errors import TrainingError
from zerotrain.runtime import console, signals
from zerotrain.runtime.faults import failure, stacks
from zerotrain.runtime.faults.relay import Relay
from zerotrain.runtime.faults.watch import Interrupt, Watch
from zerotrain.runtime.launch import launching
from zerotrain.runtime.mesh import ranks

_POLL_SECONDS = 0.25
# Launchers pass on a Ctrl-C that the terminal has already sent to every rank.
_ECHO_SECONDS = 2.0
# How long an interrupted rank has to come back, and a stopped start-up to reach its end.
_SLACK_SECONDS = 3.0
# How long it may take to find out where the ranks stand, and to say so.
_REPORT_SECONDS = 10.0
# How long a rank waits for one that has raised an error. If all raise it, none waits that long.
_DESERTED_SECONDS = 5.0


_current = Watch()


def current() -> Watch:
    return _current


@contextlib.contextmanager
def watching(
    timeout: float, stop_signals: Sequence[int] = signals.STOP_SIGNALS, interactive: bool = False
) -> Iterator[Watch]:
    """Every rank enters this, even before it joins the job.

    A second Ctrl-C interrupts at once. In an `interactive` program, such as a notebook, so does one during start-up.
    If the body raises on one rank, the ranks that then wait for it show its error and end.
    """
    global _current
    _current = watch = Watch(timeout)
    # Python runs a handler only once the main thread returns from a collective. This socket is told at once.
    listener, bell = socket.socketpair()
    listener.settimeout(_POLL_SECONDS)
    bell.setblocking(False)
    dog = _Dog(watch, listener, stop_signals)
    with (
        listener,
        bell,
        signals.handled(stop_signals, functools.partial(_on_stop, interactive)),
        signals.handled([signals.NUDGE], _on_nudge),
    ):
        before = signal.set_wakeup_fd(bell.fileno()) if signals.on_main_thread() else None
        dog.start()
        try:
            yield watch
        except Exception as error:
            dog.relay.last_word = failure.explain(error)
            raise
        finally:
            dog.dismissed = True
            bell.send(b"\0")
            dog.join(_SLACK_SECONDS)
            if before is not None:
                signal.set_wakeup_fd(before)
            _current = Watch()


def _on_stop(interactive: bool, number: int, _frame: Any) -> None:
    again = _current.stop_signal and time.monotonic() - _current.alarmed_at > _ECHO_SECONDS
    if number == signal.SIGINT and (again or (interactive and _current.starting)):
        _current.stop_clock()
        raise KeyboardInterrupt
    _current.hear(number)


def _on_nudge(_number: int, _frame: Any) -> None:
    interrupt = _current.interrupt
    _current.interrupt = None
    if interrupt and _current.dispensable is not None and (interrupt.error or _current.dispensable):
        _current.dispensable = None
        raise interrupt


class _Dog(threading.Thread):
    def __init__(self, watch: Watch, listener: socket.socket, stop_signals: Sequence[int]) -> None:
        super().__init__(daemon=True)
        self.watch = watch
        self.listener = listener
        self.stop_signals = stop_signals
        self.dismissed = False
        self._launcher = launching.launcher_pid()
        self.relay = Relay(watch)
        self._busy_at = time.monotonic()
        self._resetting = threading.Lock()
        # The very first piece of work may freeze before this thread gets another turn.
        watch.on_clock_start = self._reset_last_resort

    def run(self) -> None:
        self.relay.start()
        while not self.dismissed:
            self._listen()
            self._reset_last_resort()
            if not self.dismissed:
                self._act()
        self._reset_last_resort()
        self.relay.dismiss()

    def _reset_last_resort(self) -> None:
        """This thread cannot act while native code holds Python's lock, but faulthandler's own can."""
        with self._resetting:
            if self.watch.since and not self.dismissed:
                seconds = self.watch.timeout + _SLACK_SECONDS + _REPORT_SECONDS
                faulthandler.dump_traceback_later(seconds, file=console.errors(), exit=True)
            else:
                faulthandler.cancel_dump_traceback_later()

    def _listen(self) -> None:
        with contextlib.suppress(TimeoutError):
            for number in set(self.listener.recv(256)).intersection(self.stop_signals):
                self.watch.hear(number)
        if self._launcher not in (None, os.getppid()):
            self._launcher = None
            os.kill(os.getpid(), signal.SIGTERM)

    def _act(self) -> None:
        watch = self.watch
        if watch.starting and watch.stop_signal and time.monotonic() - watch.alarmed_at > _SLACK_SECONDS:
            signals.say_nothing_lost(watch.stop_signal, console.terminal())
            failure.leave(0)
        if not watch.peers_error or not stacks.is_waiting(watch):
            self._busy_at = time.monotonic()
        elif time.monotonic() - self._busy_at > _DESERTED_SECONDS:
            failure.fail(TrainingError(watch.peers_error))
        late, limit = watch.overdue(watch.since or self._waiting_since())
        if late > _SLACK_SECONDS:
            error = watch.error or TrainingError(f"No progress {limit}: {self.relay.everyones_place()}")
            error.add_note(watch.describe_saves())
            failure.fail(error)
        elif late > 0 and watch.dispensable is not None:
            self._nudge(TrainingError(f"No progress {limit}: rank {ranks.rank()} {stacks.place(watch)}"))
        elif watch.dispensable and (watch.stop_signal or watch.failing):
            self._nudge(None)

    def _waiting_since(self) -> float:
        """A start-up may take any time, but not keep another rank waiting for longer than the timeout."""
        return stacks.waiting_since(self.watch) if self.watch.starting and ranks.has_joined() else time.monotonic()

    def _nudge(self, error: Exception | None) -> None:
        if self.watch.thread is threading.main_thread():
            self.watch.interrupt = Interrupt(error)
            signal.pthread_kill(self.watch.thread.ident or 0, signals.NUDGE)
