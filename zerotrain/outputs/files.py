"""Naming, replacing and listing single files."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import xxhash

# All that zerotrain keeps in an output folder for itself has a name that begins so.
OWN_PREFIX = ".zerotrain"
_MOST_NAME_BYTES = 255
_UNSAFE = re.compile(r"[/\\\x00-\x1f]|^\.")


def file_name(sample: str, suffix: str = "") -> str:
    """The name of a sample's file. It stays in its folder, and other samples' names give other files.

    A name that a file may have is kept. Any other is mended and cut, and ends in a digest of what it was.
    """
    encoded = sample.encode(errors="surrogatepass")
    room = _MOST_NAME_BYTES - len(suffix.encode())
    if sample and len(encoded) <= room and not _UNSAFE.search(sample):
        return sample + suffix
    ending = f"-{xxhash.xxh3_64_hexdigest(encoded)}"
    mended = _UNSAFE.sub("_", sample).encode(errors="replace")
    return mended[: room - len(ending)].decode(errors="ignore") + ending + suffix


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden file to write, which then takes the place of `path`. So a link is replaced, and never written through.

    Its name is always the same, so that the next attempt clears what a killed one has left.
    """
    partial = path.with_name(f"{OWN_PREFIX}-{xxhash.xxh3_64_hexdigest(os.fsencode(path.name))}.partial")
    partial.unlink(missing_ok=True)
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def aside_name(path: Path) -> Path:
    """The first of NAME.aside1, NAME.aside2 and so on that is free."""
    names = (path.with_name(f"{path.name}.aside{number}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def set_aside(path: Path) -> Path:
    return path.rename(aside_name(path))


def seen_from(folder: Path, path: Path) -> str:
    """A name for `path` that is the same however it was spelt, and stays so when both are moved together."""
    return os.path.relpath(os.path.realpath(path.expanduser()), os.path.realpath(folder))


def files_under(folder: Path) -> Iterator[Path]:
    """Each file once, the folder's own first. Linked folders are followed."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        place = os.path.realpath(parent)
        if place in seen:
            folders.clear()
            continue
        seen.add(place)
        folders[:] = sorted(name for name in folders if not name.startswith(OWN_PREFIX))
        yield from (Path(parent, name) for name in sorted(files))


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
