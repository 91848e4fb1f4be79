"""Reads files that other people may have written: within a stated size and depth, and without leaving their folder."""

import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zerotrain.errors import InputError

KIB = 2**10
MIB = 2**20
GIB = 2**30
MAX_DEPTH = 64

_PIECE = MIB
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


@dataclass(frozen=True)
class Limit:
    """The most bytes that one kind of file may have, such as "a label file". docs/limits.md lists them all."""

    kind: str
    size: int

    def __str__(self) -> str:
        for unit, name in ((GIB, "GiB"), (MIB, "MiB")):
            if self.size >= unit:
                return f"{self.size / unit:g} {name}"
        return f"{self.size / KIB:g} KiB"

    def check(self, size: int, what: str | Path) -> None:
        """`size` is that of a file, or what a header says that its content takes."""
        if size > self.size:
            raise InputError(f"{what} takes {size:,} bytes, and the limit for {self.kind} is {self}.")


def read_bytes(path: Path, limit: Limit) -> bytes:
    """An `OSError` is left to the caller, who knows what a missing file means."""
    status = path.stat()
    # A link to a device or a pipe has no size, and may have no end.
    if not path.is_file():
        raise InputError(f"{path} is not a plain file, which {limit.kind} must be.")
    limit.check(status.st_size, path)
    return path.read_bytes()


def read_json(path: Path, limit: Limit, **hooks: Any) -> Any:
    """`OSError` and `ValueError` are left to the caller. `hooks` go to `json.loads`."""
    return parse_json(read_bytes(path, limit), path, **hooks)


def parse_json(content: str | bytes, what: str | Path, **hooks: Any) -> Any:
    if isinstance(content, bytes):
        content = content.decode(json.detect_encoding(content))
    if _is_too_deep(content):
        raise too_deep(what)
    return json.loads(content, **hooks)


def too_deep(what: str | Path) -> InputError:
    return InputError(f"{what} is nested more than {MAX_DEPTH} levels deep, which is the limit.")


def inside(folder: Path, name: str, named_by: str | Path) -> Path:
    """The path that a file, `named_by`, gives as `name`. It must lie in `folder`.

    Links that stand in the folder are followed, since data sets and model caches are built from them.
    """
    relative = os.path.relpath(folder / name, folder) if "\0" not in name else os.pardir
    if Path(relative).parts[:1] == (os.pardir,):
        raise InputError(f"{named_by} names {name!r}, which lies outside {folder}. Move or link the file into it.")
    return folder / relative


def _is_too_deep(text: str) -> bool:
    """It looks at the brackets outside strings, a piece at a time, so a large file is not held twice."""
    marks = bytearray()
    open_escape = b""
    for start in range(0, len(text), _PIECE):
        piece = (open_escape + text[start : start + _PIECE].encode("ascii", "replace")).replace(b"\\\\", b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        marks += piece.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = itertools.chain.from_iterable(marks.split(b'"')[::2])
    depths = itertools.accumulate(map(_DEPTH_CHANGE.__getitem__, brackets))
    return any(map(MAX_DEPTH.__lt__, depths))
