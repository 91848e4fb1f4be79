"""What no command may replace, even with --overwrite: its own inputs, checkpoints, and the files of runs."""

import collections
import contextlib
import dataclasses
import functools
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from zerotrain.errors import InputError
from zerotrain.outputs import marks
from zerotrain.outputs.files import files_under

# As paths within a run folder.
_OF_A_RUN = re.compile(
    r"(config|run)\.json|metrics\.jsonl|\.lock|\.zerotrain-run\.json|model(_ema)?(\.masks)?\.safetensors"
    r"|(checkpoints|pictures)/step_\d+.*|(starts|tensorboard|weights\.aside\d+)/.*|logs/rank\d+\.log"
)
# Their values are words, though a folder may be called "val" or "gpt".
_NOT_PATHS = {"type", "split", "classes", "class_names"}
_MOST_VALUES = 100_000
_MOST_DEPTH = 6


class Inputs:
    """The files that a job reads, and the folders that it reads from. They are known again through any link.

    All in such a folder counts, but for the results that zerotrain has put there.
    """

    def __init__(self, paths: Iterable[str | Path] = ()) -> None:
        # Most commands find nothing in their way, and then these are never looked at.
        self._sources = [paths]

    def add(self, paths: Iterable[str | Path]) -> None:
        self._sources.append(paths)
        vars(self).pop("_named", None)
        vars(self).pop("_in_folders", None)

    def holds(self, path: Path) -> bool:
        if self.names(path):
            return True
        return _identity(path) is not None and marks.of(path) is None and self.is_data(path)

    def names(self, path: Path) -> bool:
        """Whether it is one of the paths themselves."""
        identity = _identity(path)
        return identity is not None and identity in self._named

    def is_data(self, path: Path) -> bool:
        """Whether the file lies in one of the folders, or a link there leads to it."""
        parents = Path(os.path.realpath(path)).parents
        return any(_identity(parent) in self._named for parent in parents) or _identity(path) in self._in_folders

    @functools.cached_property
    def _named(self) -> dict[tuple[int, int], Path]:
        self._sources = [list(paths) for paths in self._sources]
        paths = map(Path, dict.fromkeys(itertools.chain(*self._sources)))
        return {identity: path for path in paths if (identity := _identity(path))}

    @functools.cached_property
    def _in_folders(self) -> set[tuple[int, int] | None]:
        folders = [path for path in self._named.values() if path.is_dir()]
        return {_identity(file) for folder in folders for file in files_under(folder)} - {None}


def named_paths(*values: Any) -> Iterator[Path]:
    """The files and folders that sections of a config, or objects such as data sets, name in their values."""
    queue = collections.deque((value, 0) for value in values)
    room = _MOST_VALUES
    while queue:
        value, depth = queue.popleft()
        if isinstance(value, str | os.PathLike):
            yield from _existing(os.fsdecode(value))
        elif depth < _MOST_DEPTH:
            members = list(itertools.islice(_members(value), room))
            room -= len(members)
            queue.extend((member, depth + 1) for member in members)


def owner_of(path: Path) -> str | None:
    """The checkpoint or the run that a file of this name belongs to, or would belong to."""
    for place in {Path(os.path.realpath(path.parent), path.name), Path(os.path.realpath(path))}:
        for folder in place.parents:
            if os.path.isfile(folder / "manifest.json") and any(folder.glob("weights-*.safetensors")):  # noqa: PTH113
                return f"the checkpoint {folder}"
            if _OF_A_RUN.fullmatch(place.relative_to(folder).as_posix()) and _is_run(folder):
                return f"the run {folder}"
    return None


def refuse_if_protected(path: Path, inputs: Inputs, way_out: str) -> None:
    """`way_out` is such as "Choose another folder with --out"."""
    owner = owner_of(path)
    if owner:
        raise not_ours_to_write(path, owner, way_out)
    if inputs.holds(path):
        raise InputError(f"{path} is among this command's inputs, which not even --overwrite replaces. {way_out}.")


def not_ours_to_write(path: Path, owner: str, way_out: str) -> InputError:
    return InputError(f"{path} belongs to {owner}, and not even --overwrite writes there. {way_out}.")


def _is_run(folder: Path) -> bool:
    found = [name for name in ("run.json", "config.json", "metrics.jsonl", "checkpoints") if _identity(folder / name)]
    return len(found) > 2 or _identity(folder / ".zerotrain-run.json") is not None


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | set):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif not isinstance(value, dict) and not callable(value) and type(value).__name__ != "module":
        value = getattr(value, "__dict__", None)
    if isinstance(value, Mapping):
        return (member for key, member in value.items() if not (isinstance(key, str) and key in _NOT_PATHS))
    return ()


def _existing(text: str) -> Iterator[Path]:
    # A separator such as "/" or "*" would stand for the whole disk.
    if not re.search(r"[\w.]", text) or "\n" in text:
        return
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        path = Path(text).expanduser()
        if path.exists():
            yield path
        elif "*" in text:
            yield from map(Path, glob.iglob(str(path)))  # noqa: PTH207
