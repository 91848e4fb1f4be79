"""Keeps secrets out of a rank's log, which takes all that the libraries and their child processes print.

A pipe through a filter would lose a crash's last words. So Python's streams are filtered as they write, and what comes
past them is overwritten in the file.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from zerotrain.config.references import hide
from zerotrain.secrets.redaction import redact

_PIECE_BYTES = 2**20

_blotting = threading.Lock()
_filtered: list[Any] = []
# The log, at the first byte that has not been looked at. Its folder may be moved.
_descriptor: int | None = None


def filter_streams() -> None:
    """The streams themselves are changed, since loggers already hold them."""
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None:
            vars(stream)["write"] = functools.partial(_write, stream.write)
            _filtered.append(stream)


def release_streams() -> None:
    global _descriptor
    while _filtered:
        del _filtered.pop().write
    if _descriptor is not None:
        os.close(_descriptor)
        _descriptor = None


def follow(log: Path) -> None:
    """`blot` looks at what is added to `log` from now on."""
    global _descriptor
    _descriptor = os.open(log, os.O_RDWR)
    os.lseek(_descriptor, 0, os.SEEK_END)


def blot() -> None:
    """The log keeps its length, so other processes can go on appending."""
    # A log that cannot be written must not keep a rank from ending.
    with _blotting, contextlib.suppress(OSError):
        if _descriptor is None:
            return
        with os.fdopen(_descriptor, "rb", closefd=False) as log:
            while piece := b"".join(log.readlines(_PIECE_BYTES)):
                clean = os.fsencode(redact(os.fsdecode(piece), mask="*"))
                if clean != piece:
                    os.pwrite(_descriptor, clean[:-1].ljust(len(piece) - 1) + clean[-1:], log.tell() - len(piece))


def _write(write: Callable[[str], int], text: str) -> int:
    write(hide(text))
    return len(text)
