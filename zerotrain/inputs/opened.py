"""Tells which files a piece of code opened. A user's own error seldom says which one was being read."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

# It gets the path, and the flags of `os.open`.
Listener = Callable[[str, int], None]

_CODE = (".py", ".pyc", ".so", ".nbi", ".nbc", ".lock")
_listeners: list[tuple[int, Listener]] = []


@contextlib.contextmanager
def before_each_open(listener: Listener) -> Iterator[None]:
    """Call `listener` before this thread opens a file through Python. It does not see what native code opens."""
    _install()
    entry = threading.get_ident(), listener
    _listeners.append(entry)
    try:
        yield
    finally:
        _listeners[:] = [other for other in _listeners if other is not entry]


@contextlib.contextmanager
def opened_files(with_code: bool = False) -> Iterator[list[str]]:
    """The data files that this thread opens through Python."""
    paths: list[str] = []

    def note(path: str, _flags: int) -> None:
        is_code = path.endswith(_CODE) and not with_code
        if not is_code and "__pycache__" not in path and not path.startswith(("/proc/", "/dev/")):
            paths.append(path)

    with before_each_open(note):
        yield paths


@functools.cache
def _install() -> None:
    sys.addaudithook(_tell_listeners)


def _tell_listeners(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _listeners and isinstance(arguments[0], str | os.PathLike):
        for thread, listener in _listeners:
            if thread == threading.get_ident():
                listener(str(arguments[0]), arguments[2])
