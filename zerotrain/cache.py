"""Where built kernels and data indexes are kept between runs."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from zerotrain.errors import InputError


def cache_dir(name: str) -> Path:
    """The folder for one kind of cached file, under $ZEROTRAIN_CACHE or else the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zerotrain"
    folder = Path(os.environ.get("ZEROTRAIN_CACHE") or default) / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}. Set ZEROTRAIN_CACHE to a writable folder.") from None
    return folder


def stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """An identity that changes when one of the files is added, removed or written again."""
    return [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()]


def built_once(name: str, identity: object, suffix: str, build: Callable[[Path], object]) -> Path:
    """The cached file for `identity`. The first process to ask has `build` write it, and the others wait."""
    path = cache_dir(name) / (hashlib.sha256(repr(identity).encode()).hexdigest()[:24] + suffix)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            partial = path.with_suffix(".partial" + suffix)
            build(partial)
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    return path
