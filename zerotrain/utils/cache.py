"""Where built kernels and data indexes are kept between runs."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import platformdirs
import xxhash
from filelock import FileLock

from zerotrain.errors import InputError

log = logging.getLogger(__name__)


def cache_dir(name: str) -> Path:
    """The folder for one kind of cached file, under $ZEROTRAIN_CACHE or else the user's cache folder."""
    root = os.environ.get("ZEROTRAIN_CACHE") or platformdirs.user_cache_dir("zerotrain", appauthor=False)
    folder = Path(root) / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}. Set ZEROTRAIN_CACHE to a writable folder.") from None
    return folder


def stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """An identity that changes when one of the files is added, removed or written again."""
    found = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = path.stat()
            found.append((str(path.resolve()), status.st_size, status.st_mtime_ns))
    return found


def built_once(name: str, identity: object, suffix: str, build: Callable[[Path], object]) -> Path:
    """The cached file for `identity`. The first process to ask has `build` write it, and the others wait."""
    with locked_entry(name, identity, suffix) as path:
        if not path.exists():
            write_whole(path, build)
    return path


def built_and_checked(name: str, identity: object, suffix: str, build: Callable[[Path], object]) -> Path:
    """As `built_once`, but every call reads the file through, and one that has changed since is built again."""
    with locked_entry(name, identity, suffix) as path:
        recorded = path.with_suffix(".checksum")
        if path.exists():
            if recorded.exists() and recorded.read_bytes() == _checksum(path):
                return path
            log.warning("The cached file %s fails its checksum, and is built again.", path)
        write_whole(path, build)
        recorded.write_bytes(_checksum(path))
    return path


@contextlib.contextmanager
def locked_entry(name: str, identity: object, suffix: str) -> Iterator[Path]:
    """Where the file for `identity` belongs, for one process at a time."""
    path = cache_dir(name) / (hashlib.sha256(repr(identity).encode()).hexdigest()[:24] + suffix)
    with FileLock(path.with_suffix(".lock")):
        yield path


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """A kill leaves no part of the file under its name."""
    partial = path.with_suffix(".partial" + path.suffix)
    try:
        write(partial)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()
