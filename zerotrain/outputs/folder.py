"""A folder for results: it is checked before the work, and the results move into it once they are complete."""

import collections
import contextlib
import errno
import fcntl
import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import xxhash

from zerotrain.errors import InputError
from zerotrain.outputs import marks
from zerotrain.outputs.files import OWN_PREFIX, checksum, files_under, replacing, set_aside
from zerotrain.outputs.protection import Inputs, not_ours_to_write, owner_of, refuse_if_protected
from zerotrain.outputs.staging import Staging
from zerotrain.phrases import many

log = logging.getLogger(__name__)


class Purpose(NamedTuple):
    """What files are written for. `kind` is such as "results of eval", and `origin` is a digest of what they are of."""

    kind: str
    origin: str = ""

    @classmethod
    def of(cls, kind: str, origin: Any) -> "Purpose":
        """`origin` is plain values. Only their digest is stored, since they may hold a secret."""
        return cls(kind, xxhash.xxh3_64_hexdigest(json.dumps(origin, sort_keys=True).encode()))

    def is_in(self, mark: marks.Mark | None) -> bool:
        return mark is not None and (mark.kind, mark.origin) == self

    def mark(self, file: Path, name: str) -> marks.Mark:
        return marks.Mark(self.kind, self.origin, name, checksum(file))


def declared_names(writer: Any, method: str, dataset: Any) -> list[str] | None:
    """The files that a metric or a data set will write in `method`, if it can tell. See `protocols.NamesOutputs`."""
    names = writer.output_names(method, dataset) if hasattr(writer, "output_names") else None
    return None if names is None else [str(name) for name in names]


def in_the_way(path: Path, why: str, way_out: str) -> InputError:
    """The refusal that --overwrite lifts. `why` goes on from the path, as in "was not written by zerotrain"."""
    return InputError(f"{path} {why}, and would be replaced. {way_out}, or give --overwrite.")


def check_target(path: Path, purpose: Purpose, inputs: Inputs, overwrite: bool, way_out: str) -> None:
    """Raise unless a file may be written at `path`."""
    refuse_if_protected(path, inputs, way_out)
    if path.is_dir():
        raise InputError(f"{path} is a folder, where a file is to be written. {way_out}.")
    if not os.path.lexists(path):
        parent = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        if not parent.is_dir():
            raise InputError(f"Cannot write {path}, since {parent} is no folder. {way_out}.")
    elif not overwrite and not purpose.is_in(marks.of(path)):
        raise in_the_way(path, _whose(path, purpose), way_out)


class OutputFolder:
    """One process calls `open`, `publish` and `close`. In between, any may write into `staging`."""

    def __init__(self, path: Path, purpose: Purpose, inputs: Inputs, overwrite: bool, flag: str) -> None:
        self.path = path
        self.purpose = purpose
        self.inputs = inputs
        self.overwrite = overwrite
        # Results and pictures may share a folder, and so may commands that run at the same time.
        self.staging = Staging(Path(os.path.realpath(path), f"{OWN_PREFIX}-{Purpose.of('', purpose).origin}"))
        self._way_out = f"Choose another folder with {flag}"
        self._lock: IO[str] | None = None
        self._made: list[Path] = []

    def check(self, names: Iterable[str] | None, within: str = "") -> None:
        """Before the work. `names` are the files to come in the subfolder `within`, and None if they are unknown.

        A name with a `*` is a pattern.
        """
        folder = self.path / within
        with self._writing():
            if owner := owner_of(folder / OWN_PREFIX):
                raise not_ours_to_write(folder, owner, self._way_out)
            if names is None:
                self._check_for_any_name(folder)
                return
            for name, count in collections.Counter(names).items():
                if "*" in name:
                    self._check_for_pattern(folder, name)
                elif count > 1:
                    raise InputError(f"{count} samples would all be written to {folder / name}. Rename the inputs.")
                else:
                    self._check_target(folder / name)

    def open(self) -> None:
        with self._writing():
            self._made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
            self.staging.root.mkdir(parents=True, exist_ok=True)
            lock = (self.staging.root / "lock").open("a")
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # Any other error means that the file system has no locks.
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    lock.close()
                    raise InputError(f"The same command is writing to {self.path}. Wait for it to end.") from None
            self._lock = lock
            self.staging.clear()

    def publish(self, sets_aside: bool = False) -> None:
        """Move the new files in, and remove those of the same purpose that were not written again.

        With `sets_aside`, a file that is in the way is renamed, where it would otherwise be refused.
        """
        with self._writing():
            names = self.staging.finish()
            for name in names:
                target = self.path / name
                if sets_aside and os.path.lexists(target) and not self.purpose.is_in(marks.of(target)):
                    log.warning(f"{target} {_whose(target, self.purpose)}. It is kept as {set_aside(target).name}.")
                try:
                    self._check_target(target)
                except InputError as error:
                    self._unlock()
                    raise InputError(f"{error} Until the next try, the new files are in {self.staging.new}.") from None
            # These go first, so that a kill cannot leave a complete set of new results with old ones among them.
            self._remove_stale(set(names))
            for name in names:
                self._move_in(name)

    def close(self) -> None:
        """Drop whatever was not published, and the folders that were made for it."""
        if self._lock is None:
            return
        self._unlock()
        shutil.rmtree(self.staging.root, ignore_errors=True)
        with contextlib.suppress(OSError):
            for folder in self._made:
                folder.rmdir()

    @contextlib.contextmanager
    def written(self, sets_aside: bool = False) -> Iterator[Path]:
        """The folder to write into, for work that is done by one process."""
        self.open()
        with contextlib.closing(self):
            with self.staging.watched():
                yield self.staging.new
            self.publish(sets_aside)

    def _check_target(self, path: Path) -> None:
        check_target(path, self.purpose, self.inputs, self.overwrite, self._way_out)

    def _check_for_pattern(self, folder: Path, pattern: str) -> None:
        for path in sorted(folder.glob(pattern)):
            if not _is_hidden(path, folder) and not path.is_dir() and not self._is_of_another_sort(path):
                self._check_target(path)

    def _check_for_any_name(self, folder: Path) -> None:
        """A run's files and the config are not held against the folder, since `publish` never replaces those."""
        for path in files_under(folder):
            if _is_hidden(path, folder) or self._is_of_another_sort(path):
                continue
            if self.purpose.is_in(marks.of(path)) or owner_of(path):
                continue
            if path.parent == folder and self.inputs.is_data(path):
                refuse_if_protected(path, self.inputs, self._way_out)
            if not self.overwrite:
                raise InputError(
                    f"{path} {_whose(path, self.purpose)}, and the new files' names are not known before the work. "
                    f"{self._way_out}, or give --overwrite to replace what is in their way."
                )

    def _is_of_another_sort(self, path: Path) -> bool:
        """Pictures beside results, or another command's folder within this one, will hardly be in the way."""
        name = path.relative_to(self.path).as_posix()
        sort = self.purpose.kind.split()[0]
        return any(mark.name != name or not mark.kind.startswith(sort) for mark in marks.recorded(path))

    def _remove_stale(self, written: set[str]) -> None:
        stale = []
        for path in files_under(self.path):
            name = path.relative_to(self.path).as_posix()
            once_ours = any(self.purpose.is_in(mark) and mark.name == name for mark in marks.recorded(path))
            if once_ours and name not in written and marks.of(path) and not self.inputs.holds(path):
                stale.append(path)
        for path in stale:
            path.unlink()
            marks.forget(path)
            with contextlib.suppress(OSError):
                for folder in path.relative_to(self.path).parents[:-1]:
                    (self.path / folder).rmdir()
        if stale:
            log.info(f"Removed {many(len(stale), 'file')} that only an earlier call wrote, such as {stale[0]}.")

    def _move_in(self, name: str) -> None:
        new = self.staging.new / name
        target = self.path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as partial:
            # A linked subfolder may lie on another disk.
            shutil.move(new, partial)
            if partial.is_file() and not partial.is_symlink():
                marks.put(self.purpose.mark(partial, name), partial, target)

    def _unlock(self) -> None:
        if self._lock is not None:
            self._lock.close()
        self._lock = None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror or error}. {self._way_out}.") from None


def _is_hidden(path: Path, folder: Path) -> bool:
    return any(part.startswith(".") for part in path.relative_to(folder).parts)


def _whose(path: Path, purpose: Purpose) -> str:
    mark = marks.of(path)
    if mark is None and marks.recorded(path):
        return "has been changed since zerotrain wrote it"
    if mark is None:
        return "is not known as zerotrain's"
    if mark.kind == purpose.kind:
        return f"holds {mark.kind} for other inputs"
    return f"holds {mark.kind}"
