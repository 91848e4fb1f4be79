"""What a rank's main thread and its watchdog know of each other."""

import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

# After SIGTERM or an error, the least time that one piece of work may still take. Launchers kill after 30 s.
_HURRY_SECONDS = 15.0


class Interrupt(BaseException):
    """Breaks off user code, past its own `except Exception`. Without an `error`, the work is just no longer needed."""

    def __init__(self, error: Exception | None) -> None:
        self.error = error


@dataclass
class Watch:
    timeout: float = 0.0
    thread: threading.Thread = field(default_factory=threading.current_thread)
    starting: bool = True
    stop_signal: int = 0
    # An error on this rank that the others have yet to learn of, and whether any rank has one.
    error: Exception | None = None
    failing: bool = False
    # While user code runs that may be broken off: whether a stop can do without its result.
    dispensable: bool | None = None
    # The error that another rank has raised to its program, and so has left the run with.
    peers_error: str | None = None
    # What the checkpoints hold, for the message about a stall.
    describe_saves: Callable[[], str] = str
    doing: str = "starting"
    # When that began. The clock stands still during start-up, which may build kernels and index data.
    since: float | None = None
    on_clock_start: Callable[[], object] = str
    patient: bool = False
    # The most seconds that a piece of work has taken.
    longest: float = 0.0
    # When the stop signal or the error came.
    alarmed_at: float = 0.0
    interrupt: Interrupt | None = None

    def heartbeat(self, doing: str, patient: bool = False) -> None:
        """Report progress. `patient` work gets all of the timeout even when the job is in a hurry."""
        now = time.monotonic()
        before = self.since
        self.longest = max(self.longest, now - (before or now))
        self.since = now
        self.doing = doing
        self.patient = patient
        if before is None:
            self.on_clock_start()

    def stop_clock(self) -> None:
        """The run is over, and the clock stands still again."""
        self.since = None
        self.starting = False

    def hear(self, number: int) -> None:
        """Note a stop signal. The first one counts, except that SIGTERM takes the place of any other."""
        is_more_urgent = number == signal.SIGTERM and self.stop_signal != signal.SIGTERM
        if not self.stop_signal or is_more_urgent:
            self.alarmed_at = time.monotonic()
            self.stop_signal = number

    def overdue(self, since: float) -> tuple[float, str]:
        """The seconds by which the present work has passed its limit, and that limit in words."""
        now = time.monotonic()
        limits = [(now - since - self.timeout, f"for {self.timeout:g} s (engine.timeout)")]
        is_hurried = self.failing or self.stop_signal == signal.SIGTERM
        if self.since and not self.patient and is_hurried:
            # Work that has always been slow is no stall.
            seconds = max(_HURRY_SECONDS, 3 * self.longest)
            cause = "an error" if self.failing else "SIGTERM"
            late = now - max(self.since, self.alarmed_at) - seconds
            limits.append((late, f"for {seconds:.0f} s after {cause}"))
        return max(limits)
