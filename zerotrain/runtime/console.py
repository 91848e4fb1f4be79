"""Keeps the terminal for zerotrain and the user's own prints, and sends the engines' chatter to a log file."""

import contextlib
import errno
import hashlib
import io
import logging
import os
import shutil
import socket
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TextIO

from tqdm import tqdm

from zerotrain.config.references import hide
from zerotrain.runtime import log_secrets
from zerotrain.utils.libraries import is_library

log = logging.getLogger("zerotrain")

# The real standard output and error, while file descriptors 1 and 2 lead to the log.
_terminal: tuple[TextIO, TextIO] | None = None
_early_log: IO[bytes] | None = None


class _Screen(io.FileIO):
    """Ctrl-C also ends a `tee`, and a signal may end the launcher that reads this. The run must still save."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            return len(data)


class _Handler(logging.Handler):
    """Rank 0 prints the news. A warning is printed by the first rank on each host that comes to it."""

    def __init__(self) -> None:
        super().__init__()
        self.store: Any = None
        self.process = os.getpid()
        self._said = Counter[str]()

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        text = hide(record.getMessage())
        if is_warning:
            text = f"warning: {text}"
        log_only(text)
        if is_warning and self.store is not None:
            is_shown = self._is_first_to_say(text)
        else:
            is_shown = os.environ.get("RANK", "0") == "0"
        if is_shown:
            tqdm.write(text, file=sys.stdout)
            sys.stdout.flush()

    def _is_first_to_say(self, text: str) -> bool:
        # A loader's worker cannot use its rank's connection, and speaks of samples of its own.
        if os.getpid() != self.process:
            return True
        key = hashlib.sha256(f"{socket.gethostname()} {text}".encode(errors="replace")).hexdigest()
        self._said[key] += 1
        try:
            return bool(self.store.add(f"warning/{key}/{self._said[key]}", 1) == 1)
        except RuntimeError:
            # The store has gone with a rank or a launcher.
            return True


_handler = _Handler()


def show_messages() -> None:
    """Print what zerotrain's loggers say."""
    if not log.handlers:
        log.addHandler(_handler)
        log.setLevel(logging.INFO)
        log.propagate = False


def show_all_ranks_warnings(store: Any) -> None:
    """Through the job's `store`, the ranks learn whether another has said the same."""
    _handler.store = store
    _handler.process = os.getpid()


def silence() -> None:
    """For a helper process, which would only repeat what the ranks have said."""
    log.setLevel(logging.ERROR)
    sys.stdout = sys.stderr


def terminal() -> TextIO:
    """The real standard output."""
    return _terminal[0] if _terminal else sys.stdout


def errors() -> TextIO:
    """The terminal's error stream."""
    return _terminal[1] if _terminal else sys.stderr


def capture(stdout_is_reserved: bool = False) -> None:
    """Divert native output, warnings and the engines' loggers. With `stdout_is_reserved`, prints go to stderr."""
    global _terminal, _early_log
    if _terminal:
        return
    _flush()
    out, err = (io.TextIOWrapper(io.BufferedWriter(_Screen(os.dup(fd), "w")), line_buffering=True) for fd in (1, 2))
    _terminal = (out, err)
    _early_log = tempfile.TemporaryFile()  # noqa: SIM115
    _point_at(_early_log.fileno())
    log_secrets.filter_streams()
    sys.stdout = err if stdout_is_reserved else out


@contextlib.contextmanager
def captured() -> Iterator[None]:
    """`capture` inside a program that goes on afterwards. Its own prints and logging stay where they were."""
    global _terminal
    if _terminal:
        yield
        return
    stdout = sys.stdout
    capture()
    assert _terminal and _early_log
    screens = dict(zip((sys.__stdout__, sys.__stderr__), _terminal, strict=True))
    # A notebook's streams do not lead to the descriptors.
    sys.stdout = screens.get(stdout, stdout)
    loggers = [logging.root, logging.getLogger("__main__")]
    handlers: list[Any] = [h for logger in loggers for h in logger.handlers if type(h) is logging.StreamHandler]
    streams = [handler.setStream(screens.get(handler.stream, handler.stream)) for handler in handlers]
    try:
        yield
    finally:
        finish_log()
        log_secrets.release_streams()
        for handler, stream in zip(handlers, streams, strict=True):
            handler.setStream(stream or handler.stream)
        for fd, screen in zip((1, 2), _terminal, strict=True):
            os.dup2(screen.fileno(), fd)
        _early_log.close()
        sys.stdout = stdout
        _terminal = None


def log_to(path: Path) -> None:
    """Append what was diverted so far, and all that follows, to `path`."""
    if _early_log is None or _early_log.closed:
        return
    _flush()
    path.parent.mkdir(exist_ok=True)
    with _early_log, path.open("ab") as file:
        log_secrets.follow(path)
        _early_log.seek(0)
        shutil.copyfileobj(_early_log, file)
        file.flush()
        _point_at(file.fileno())
    log_secrets.blot()


def finish_log() -> None:
    """Before the process ends, or leaves the job."""
    _flush()
    log_secrets.blot()


@contextlib.contextmanager
def chatter() -> Iterator[None]:
    """Send prints to the log as well. Loggers made in here keep writing there."""
    with contextlib.redirect_stdout(sys.__stdout__ if _terminal else sys.stdout):
        yield


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Drop all output for a while."""
    _flush()
    saved = os.dup(1), os.dup(2)
    with Path(os.devnull).open("w") as nowhere:
        _point_at(nowhere.fileno())
    try:
        with contextlib.redirect_stdout(sys.__stdout__):
            yield
    finally:
        _flush()
        for fd, copy in zip((1, 2), saved, strict=True):
            os.dup2(copy, fd)
            os.close(copy)


def print_result(text: str) -> None:
    """Print on the real standard output, even if that is reserved."""
    print(text, file=terminal(), flush=True)


def log_only(text: str) -> None:
    if _terminal:
        # A full disk is reported by whatever cannot do without it.
        with contextlib.suppress(OSError):
            os.write(1, hide(text).encode(errors="replace") + b"\n")


def announce(text: str) -> None:
    """Tell the terminal from this rank, whichever it is, even inside `chatter`."""
    print(hide(text), file=errors(), flush=True)


def _point_at(fd: int) -> None:
    os.dup2(fd, 1)
    os.dup2(fd, 2)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        # What waits for a full disk is only a log.
        with contextlib.suppress(OSError):
            if stream:
                stream.flush()


@contextlib.contextmanager
def showing_python_warnings() -> Iterator[None]:
    """Show what the user's own code gives to `warnings.warn`. The libraries' warnings go on to the log."""
    usual = warnings.showwarning

    def show(message: Any, category: type[Warning], filename: str, lineno: int, *rest: Any, **named: Any) -> None:
        if _is_the_users(filename):
            log.warning(f"{Path(filename).name}:{lineno}: {message}")
        else:
            usual(message, category, filename, lineno, *rest, **named)

    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = usual


def show_logged_warnings() -> None:
    """Show the warnings that the user's own code logs, for the rest of the process.

    A handler on the root logger would keep `logging.basicConfig` from working.
    """
    usual = logging.getLogRecordFactory()

    def make(*args: Any, **named: Any) -> logging.LogRecord:
        record = usual(*args, **named)
        is_shown_anyway = str(record.name).partition(".")[0] == "zerotrain"
        if (record.levelno or 0) >= logging.WARNING and not is_shown_anyway and _is_the_users(record.pathname):
            log.warning(record.getMessage())
        return record

    logging.setLogRecordFactory(make)


def _is_the_users(filename: str) -> bool:
    return not is_library(filename) and Path(filename).is_file()
