"""Reads files that other people may have written: within a stated size and depth, and without leaving their folder."""

import itertools
import json
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zerotrain.errors import InputError

KIB = 2**10
MIB = 2**20
GIB = 2**30
MAX_DEPTH = 64
MOST_EXPANSION = 100
FREE_EXPANSION = 64 * MIB

_LONGEST_NAME = 255
_LONGEST_PATH = 2048
_PIECE = MIB
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


@dataclass(frozen=True)
class Limit:
    """The most bytes that one kind of file may have, such as "a label file". docs/reference/limits.md lists them."""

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


def size_of(path: Path) -> int:
    """An `OSError` is left to the caller, who knows what a missing file means."""
    status = path.stat()
    # A link to a device or a pipe has no size, and may have no end.
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not a plain file.")
    return status.st_size


def check_file(path: Path, limit: Limit) -> int:
    """Its size, for a file that another library opens."""
    size = size_of(path)
    limit.check(size, path)
    return size


def check_expansion(size: int, packed: int, what: str | Path) -> None:
    """For content of any size, of which `packed` bytes stand for `size`."""
    if size > max(FREE_EXPANSION, MOST_EXPANSION * packed):
        raise InputError(
            f"{what} expands from {packed:,} bytes to more than {MOST_EXPANSION} times that, which is the limit. "
            "If that is meant, store it in full and without compression."
        )


def read_bytes(path: Path, limit: Limit) -> bytes:
    check_file(path, limit)
    return path.read_bytes()


def read_json(path: Path, limit: Limit, **hooks: Any) -> Any:
    """`OSError` and `ValueError` are left to the caller. `hooks` go to `json.loads`."""
    return parse_json(read_bytes(path, limit), path, **hooks)


def parse_json(content: str | bytes, what: str | Path, **hooks: Any) -> Any:
    if isinstance(content, bytes):
        content = content.decode(json.detect_encoding(content))
    check_depth(content, what)
    return json.loads(content, **hooks)


def too_deep(what: str | Path, depth: int = MAX_DEPTH) -> InputError:
    return InputError(f"{what} is nested more than {depth} levels deep, which is the limit.")


def inside(folder: Path, name: str, named_by: str | Path) -> Path:
    """The path that a file, `named_by`, gives as `name`. It must lie in `folder`.

    Links that stand in the folder are followed, since data sets and model caches are built from them.
    """
    if not _is_a_name(name):
        raise InputError(f"{named_by} names {name[:200]!r}, which no file can be called.")
    relative = os.path.relpath(folder / name, folder)
    if _leads_up(relative) and Path(name).is_absolute():
        # The folder itself may have been given through a link.
        relative = os.path.relpath(name, folder.resolve())
    if _leads_up(relative):
        raise InputError(f"{named_by} names {name!r}, which lies outside {folder}. Move or link the file into it.")
    return folder / relative


def _is_a_name(name: str) -> bool:
    """The system would raise errors of its own for these."""
    try:
        encoded = os.fsencode(name)
    except UnicodeEncodeError:
        return False
    if b"\0" in encoded or len(encoded) > _LONGEST_PATH:
        return False
    return all(len(part) <= _LONGEST_NAME for part in encoded.split(b"/"))


def _leads_up(relative: str) -> bool:
    return relative.partition(os.sep)[0] == os.pardir


def check_depth(text: str, what: str | Path, most: int = MAX_DEPTH) -> None:
    """Of JSON. It looks at the brackets outside strings, a piece at a time, so a large file is not held twice."""
    depth = 0
    open_escape = b""
    open_quote = b""
    for start in range(0, len(text), _PIECE):
        piece = open_escape + text[start : start + _PIECE].encode("ascii", "replace")
        # Without the escaped backslashes, each that is left escapes the character after it.
        piece = piece.replace(b"\\\\", b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        marks = open_quote + piece.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
        parts = marks.replace(b'""', b"").split(b'"')
        open_quote = b"" if len(parts) % 2 else b'"'
        brackets = b"".join(parts[::2])
        depths = list(itertools.accumulate(map(_DEPTH_CHANGE.__getitem__, brackets), initial=depth))
        if max(depths) > most:
            raise too_deep(what, most)
        depth = depths[-1]
