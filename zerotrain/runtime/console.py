"""Keeps the terminal for zerotrain and the user's own prints, and sends the engines' chatter to a log file."""

import contextlib
import errno
import functools
import hashlib
import io
import logging
import os
import shutil
import socket
import sys
import tempfile
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, TextIO

from tqdm import tqdm

from zerotrain.config.references import hide
from zerotrain.secrets.redaction import redact
from zerotrain.utils.libraries import is_library

log = logging.getLogger("zerotrain")

_PIECE_BYTES = 2**20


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


class _SecretFilter:
    """Keeps secrets out of a rank's log, which takes all that the libraries and their child processes print.

    A pipe through a filter would lose a crash's last words. So Python's streams are filtered as they write, and what
    comes past them is overwritten in the file.
    """

    def __init__(self) -> None:
        self._masking = threading.Lock()
        self._streams: list[Any] = []
        # The log, at the first byte that has not been looked at. Its folder may be moved.
        self._descriptor: int | None = None

    def filter_streams(self) -> None:
        """The streams themselves are changed, since loggers already hold them."""
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream is not None:
                vars(stream)["write"] = functools.partial(_write_without_secrets, stream.write)
                self._streams.append(stream)

    def release(self) -> None:
        while self._streams:
            del self._streams.pop().write
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def follow(self, path: Path) -> None:
        """`mask_log` looks at what is added to this file from now on."""
        self._descriptor = os.open(path, os.O_RDWR)
        os.lseek(self._descriptor, 0, os.SEEK_END)

    def mask_log(self) -> None:
        """The log keeps its length, so other processes can go on appending."""
        # A log that cannot be written must not keep a rank from ending.
        with self._masking, contextlib.suppress(OSError):
            if self._descriptor is None:
                return
            with os.fdopen(self._descriptor, "rb", closefd=False) as file:
                while piece := b"".join(file.readlines(_PIECE_BYTES)):
                    clean = os.fsencode(redact(os.fsdecode(piece), mask="*"))
                    if clean != piece:
                        padded = clean[:-1].ljust(len(piece) - 1) + clean[-1:]
                        os.pwrite(self._descriptor, padded, file.tell() - len(piece))


class _Terminal(NamedTuple):
    """The real standard output and error."""

    out: TextIO
    err: TextIO


class _Console:
    """Where this process's output goes."""

    def __init__(self) -> None:
        self.handler = _Handler()
        self.secrets = _SecretFilter()
        # It is set while file descriptors 1 and 2 lead to the log.
        self.terminal: _Terminal | None = None
        # It takes the output until the run has a folder for its log.
        self.early_log: IO[bytes] | None = None


_console = _Console()


def show_messages() -> None:
    """Print what zerotrain's loggers say."""
    if not log.handlers:
        log.addHandler(_console.handler)
        log.setLevel(logging.INFO)
        log.propagate = False


def show_all_ranks_warnings(store: Any) -> None:
    """Through the job's `store`, the ranks learn whether another has said the same."""
    _console.handler.store = store
    _console.handler.process = os.getpid()


def silence() -> None:
    """For a helper process, which would only repeat what the ranks have said."""
    log.setLevel(logging.ERROR)
    sys.stdout = sys.stderr


def terminal() -> TextIO:
    """The real standard output."""
    return _console.terminal.out if _console.terminal else sys.stdout


def errors() -> TextIO:
    """The terminal's error stream."""
    return _console.terminal.err if _console.terminal else sys.stderr


def capture(stdout_is_reserved: bool = False) -> None:
    """Divert native output, warnings and the engines' loggers. With `stdout_is_reserved`, prints go to stderr."""
    if _console.terminal:
        return
    _flush()
    _console.terminal = _Terminal(out=_duplicate(1), err=_duplicate(2))
    _console.early_log = tempfile.TemporaryFile()  # noqa: SIM115
    _point_at(_console.early_log.fileno())
    _console.secrets.filter_streams()
    sys.stdout = errors() if stdout_is_reserved else terminal()


@contextlib.contextmanager
def captured() -> Iterator[None]:
    """`capture` inside a program that goes on afterwards. Its own prints and logging stay where they were."""
    if _console.terminal:
        yield
        return
    stdout = sys.stdout
    capture()
    screens: dict[Any, TextIO] = {sys.__stdout__: terminal(), sys.__stderr__: errors()}
    # A notebook's streams do not lead to the descriptors.
    sys.stdout = screens.get(stdout, stdout)
    handlers = _programs_handlers()
    # setStream returns the stream that it has replaced, and None if there was nothing to change.
    streams = [handler.setStream(screens.get(handler.stream, handler.stream)) for handler in handlers]
    try:
        yield
    finally:
        finish_log()
        _console.secrets.release()
        for handler, stream in zip(handlers, streams, strict=True):
            handler.setStream(stream or handler.stream)
        os.dup2(terminal().fileno(), 1)
        os.dup2(errors().fileno(), 2)
        assert _console.early_log is not None
        _console.early_log.close()
        sys.stdout = stdout
        _console.terminal = None


def log_to(path: Path) -> None:
    """Append what was diverted so far, and all that follows, to `path`."""
    early_log = _console.early_log
    if early_log is None or early_log.closed:
        return
    _flush()
    path.parent.mkdir(exist_ok=True)
    with early_log, path.open("ab") as file:
        _console.secrets.follow(path)
        early_log.seek(0)
        shutil.copyfileobj(early_log, file)
        file.flush()
        _point_at(file.fileno())
    mask_secrets_in_log()


def finish_log() -> None:
    """Before the process ends, or leaves the job."""
    _flush()
    mask_secrets_in_log()


def mask_secrets_in_log() -> None:
    """Overwrite those that native code and child processes have printed since the last call."""
    _console.secrets.mask_log()


@contextlib.contextmanager
def chatter() -> Iterator[None]:
    """Send prints to the log as well. Loggers made in here keep writing there."""
    with contextlib.redirect_stdout(sys.__stdout__ if _console.terminal else sys.stdout):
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
    if _console.terminal:
        # A full disk is reported by whatever cannot do without it.
        with contextlib.suppress(OSError):
            os.write(1, hide(text).encode(errors="replace") + b"\n")


def announce(text: str) -> None:
    """Tell the terminal from this rank, whichever it is, even inside `chatter`."""
    print(hide(text), file=errors(), flush=True)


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
        is_warning = (record.levelno or 0) >= logging.WARNING
        if is_warning and not is_shown_anyway and _is_the_users(record.pathname):
            log.warning(record.getMessage())
        return record

    logging.setLogRecordFactory(make)


def _is_the_users(filename: str) -> bool:
    return not is_library(filename) and Path(filename).is_file()


def _programs_handlers() -> list[Any]:
    """The logging handlers with which the user's program prints."""
    loggers = [logging.root, logging.getLogger("__main__")]
    return [handler for logger in loggers for handler in logger.handlers if type(handler) is logging.StreamHandler]


def _write_without_secrets(write: Callable[[str], int], text: str) -> int:
    write(hide(text))
    return len(text)


def _duplicate(fd: int) -> TextIO:
    return io.TextIOWrapper(io.BufferedWriter(_Screen(os.dup(fd), "w")), line_buffering=True)


def _point_at(fd: int) -> None:
    os.dup2(fd, 1)
    os.dup2(fd, 2)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        # What waits for a full disk is only a log.
        with contextlib.suppress(OSError):
            if stream:
                stream.flush()
