"""Tells which files a piece of code opened. A user's own error seldom says which one was being read."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

_CODE = (".py", ".pyc", ".so", ".nbi", ".nbc", ".lock")
_listeners: list[tuple[int, list[str]]] = []


@contextlib.contextmanager
def opened_files() -> Iterator[list[str]]:
    """The data files that this thread opens through Python. It does not see those that native code opens."""
    _install()
    listener = threading.get_ident(), list[str]()
    _listeners.append(listener)
    try:
        yield listener[1]
    finally:
        _listeners[:] = [other for other in _listeners if other is not listener]


@functools.cache
def _install() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _listeners and isinstance(arguments[0], str | os.PathLike):
        path = str(arguments[0])
        if not path.endswith(_CODE) and "__pycache__" not in path and not path.startswith(("/proc/", "/dev/")):
            for thread, paths in _listeners:
                if thread == threading.get_ident():
                    paths.append(path)
