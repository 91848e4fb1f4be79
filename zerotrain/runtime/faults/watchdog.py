"""A thread that hears stop signals, and ends a job that stalls, whatever the main thread is waiting in."""

import contextlib
import faulthandler
import functools
import itertools
import os
import signal
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from zerotrain.errors import TrainingError
from zerotrain.runtime import console, signals
from zerotrain.runtime.faults import failure, stacks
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
# How long the other ranks have to say where they stand.
_ANSWER_SECONDS = 1.5
_PLACES_SHOWN = 8


class _Watchdog:
    """The watch of the run that this process is in, and the signal handlers that act on it."""

    def __init__(self) -> None:
        self.watch = Watch()
        # A program may run several times in one job, and each run has its own keys in the store.
        self.run_numbers = itertools.count()

    def on_stop(self, interactive: bool, number: int, _frame: Any) -> None:
        watch = self.watch
        again = watch.stop_signal and time.monotonic() - watch.alarmed_at > _ECHO_SECONDS
        if number == signal.SIGINT and (again or (interactive and watch.starting)):
            watch.stop_clock()
            raise KeyboardInterrupt
        watch.hear(number)

    def on_nudge(self, _number: int, _frame: Any) -> None:
        watch = self.watch
        interrupt = watch.interrupt
        watch.interrupt = None
        if interrupt and watch.dispensable is not None and (interrupt.error or watch.dispensable):
            watch.dispensable = None
            raise interrupt


_watchdog = _Watchdog()


def current() -> Watch:
    return _watchdog.watch


@contextlib.contextmanager
def watching(
    timeout: float, stop_signals: Sequence[int] = signals.STOP_SIGNALS, interactive: bool = False
) -> Iterator[Watch]:
    """Every rank enters this, even before it joins the job.

    A second Ctrl-C interrupts at once. In an `interactive` program, such as a notebook, so does one during start-up.
    If the body raises on one rank, the ranks that then wait for it show its error and end.
    """
    watch = Watch(timeout)
    _watchdog.watch = watch
    # Python runs a handler only once the main thread returns from a collective. This socket is told at once.
    listener, wakeup = socket.socketpair()
    listener.settimeout(_POLL_SECONDS)
    wakeup.setblocking(False)
    relay = _Relay(watch, f"relay{next(_watchdog.run_numbers)}")
    monitor = _Monitor(watch, relay, listener, stop_signals)
    with (
        listener,
        wakeup,
        signals.handled(stop_signals, functools.partial(_watchdog.on_stop, interactive)),
        signals.handled([signals.NUDGE], _watchdog.on_nudge),
    ):
        before = None
        if signals.on_main_thread():
            before = signal.set_wakeup_fd(wakeup.fileno())
        monitor.start()
        try:
            yield watch
        except Exception as error:
            relay.raised = failure.explain(error)
            raise
        finally:
            monitor.dismissed = True
            wakeup.send(b"\0")
            monitor.join(_SLACK_SECONDS)
            if before is not None:
                signal.set_wakeup_fd(before)
            _watchdog.watch = Watch()


class _Monitor(threading.Thread):
    """Listens for signals, keeps the time, and acts when the main thread does not."""

    def __init__(self, watch: Watch, relay: "_Relay", listener: socket.socket, stop_signals: Sequence[int]) -> None:
        super().__init__(daemon=True)
        self.watch = watch
        self.listener = listener
        self.stop_signals = stop_signals
        self.dismissed = False
        self._launcher = launching.launcher_pid()
        self.relay = relay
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
            error = watch.error or TrainingError(f"No progress {limit}: {self.relay.describe_all_ranks()}")
            error.add_note(watch.describe_saves())
            failure.fail(error)
        elif late > 0 and watch.dispensable is not None:
            self._nudge(TrainingError(f"No progress {limit}: rank {ranks.rank()} {stacks.describe(watch)}"))
        elif watch.dispensable and (watch.stop_signal or watch.failing):
            self._nudge(None)

    def _waiting_since(self) -> float:
        """A start-up may take any time, but not keep another rank waiting for longer than the timeout."""
        if self.watch.starting and ranks.has_joined():
            return stacks.waiting_since(self.watch)
        return time.monotonic()

    def _nudge(self, error: Exception | None) -> None:
        if self.watch.thread is threading.main_thread():
            self.watch.interrupt = Interrupt(error)
            signal.pthread_kill(self.watch.thread.ident or 0, signals.NUDGE)


class _Relay(threading.Thread):
    """Passes stop signals, errors and places between the ranks' watchdogs, through the job's store.

    It has a thread of its own, since a call to a store whose host has gone silent never returns.
    """

    def __init__(self, watch: Watch, prefix: str) -> None:
        super().__init__(daemon=True)
        self.watch = watch
        self._prefix = prefix
        self._dismissed = threading.Event()
        self._asking = False
        self._places: dict[int, str] = {}
        # The error with which this rank leaves the run.
        self.raised: str | None = None

    def run(self) -> None:
        store = None
        is_last = False
        while not is_last:
            is_last = self._dismissed.wait(_POLL_SECONDS)
            if is_last and not self.raised:
                return
            # The store may have gone with a rank or a launcher.
            with contextlib.suppress(RuntimeError):
                if ranks.has_joined() and ranks.size() > 1:
                    store = store or failure.shared_store(self._prefix)
                    self._pass_alarms(store)
                    self._pass_places(store)

    def dismiss(self) -> None:
        self._dismissed.set()
        self.join(_ANSWER_SECONDS)

    def describe_all_ranks(self) -> str:
        """One line for each place, those that hold the job up first."""
        self._asking = True
        if ranks.size() > 1:
            time.sleep(_ANSWER_SECONDS)
        known = self._places | {ranks.rank(): stacks.describe(self.watch)}
        silent = f"does not answer: rank {ranks.rank()} has lost contact with it"
        ranks_by_place = defaultdict(list)
        for rank in range(ranks.size()):
            ranks_by_place[known.get(rank, silent)].append(rank)
        places = sorted(ranks_by_place, key=lambda place: place.startswith(stacks.WAITING))
        lines = []
        for place in places[:_PLACES_SHOWN]:
            first, *others = ranks_by_place[place]
            more = f" (and {len(others)} more)" if others else ""
            lines.append(f"rank {first}{more} {place}")
        return "\n".join(lines)

    def _pass_alarms(self, store: Any) -> None:
        watch = self.watch
        if watch.stop_signal:
            store.compare_set("stop", "", str(watch.stop_signal))
        if watch.error:
            store.compare_set("failing", "", "yes")
        if self.raised:
            store.compare_set("raised", "", self.raised)
        if not watch.peers_error and store.check(["raised"]):
            watch.peers_error = store.get("raised").decode()
        if store.check(["stop"]):
            watch.hear(int(store.get("stop")))
        if not watch.failing and store.check(["failing"]):
            watch.alarmed_at = time.monotonic()
            watch.failing = True

    def _pass_places(self, store: Any) -> None:
        if self._asking:
            store.compare_set("where", "", "asked")
        if store.check(["where"]):
            store.set(f"where/{ranks.rank()}", stacks.describe(self.watch))
        if not self._asking:
            return
        for rank in range(ranks.size()):
            if rank not in self._places and store.check([f"where/{rank}"]):
                self._places[rank] = store.get(f"where/{rank}").decode()
