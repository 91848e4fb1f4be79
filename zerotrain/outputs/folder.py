"""A folder for results: it is checked before the work, and the results move into it once they are complete."""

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
from zerotrain.outputs.files import OWN_PREFIX, checksum, files_under, replacing, seen_from, set_aside
from zerotrain.outputs.protection import Inputs, not_ours_to_write, owner_of, refuse_if_protected
from zerotrain.outputs.staging import Staging
from zerotrain.utils.phrases import many

log = logging.getLogger(__name__)


# A file's name, with the input file that it is of if there is one.
Name = str | tuple[str, Path]


class Purpose(NamedTuple):
    """What files are written for. `kind` is such as "results of eval", and `origin` is a digest of what they are of.

    Unless it `is_certain`, other inputs may have the same digest, and so no file is removed as stale. If it
    `is_per_file`, a result may also replace one of the same input file that came from a larger or smaller set of them.
    """

    kind: str
    origin: str = ""
    is_certain: bool = True
    is_per_file: bool = False

    @classmethod
    def of(cls, kind: str, origin: Any, is_certain: bool = True, is_per_file: bool = False) -> "Purpose":
        """`origin` is plain values. Only their digest is stored, since they may hold a secret."""
        return cls(kind, _digest(origin), is_certain, is_per_file)

    def is_in(self, mark: marks.Mark | None, source: str = "") -> bool:
        if mark is None or mark.kind != self.kind:
            return False
        return mark.origin == self.origin or (source != "" and mark.source == source)


def declared_names(writer: Any, method: str, dataset: Any) -> Iterable[Name] | None:
    """The files that a metric or a data set will write in `method`, if it can tell. See `protocols.NamesOutputs`."""
    if not hasattr(writer, "output_names"):
        return None
    return writer.output_names(method, dataset)


def in_the_way(path: Path, why: str, way_out: str) -> InputError:
    """The refusal that --overwrite lifts. `why` goes on from the path, as in "was not written by zerotrain"."""
    return InputError(f"{path} {why}, and would be replaced. {way_out}, or give --overwrite.")


class OutputFolder:
    """One process calls `open`, `publish` and `close`. In between, any may write into `staging`."""

    def __init__(
        self, path: Path, purpose: Purpose, inputs: Inputs, overwrite: bool, way_out: str, label: str = ""
    ) -> None:
        """`way_out` is such as "Choose another folder with --out".

        Commands of one purpose may write into one folder at the same time only if they differ in their `label`.
        """
        self.path = path
        self.purpose = purpose
        self.inputs = inputs
        self.overwrite = overwrite
        self.staging = Staging(Path(os.path.realpath(path), f"{OWN_PREFIX}-{_digest([*purpose, label])}"))
        self._way_out = way_out
        self._sources: dict[Path, str] = {}
        self._lock: IO[str] | None = None
        self._made: list[Path] = []

    def check(self, names: Iterable[Name] | None, within: str = "") -> None:
        """Before the work. `names` are the files to come in the subfolder `within`, and None if they are unknown.

        A name with a `*` is a pattern.
        """
        folder = self.path / within
        with self._writing():
            owner = owner_of(folder / OWN_PREFIX)
            if owner:
                raise not_ours_to_write(folder, owner, self._way_out)
            if names is None:
                self._check_for_any_name(folder)
                return
            taken: dict[Path, Path | None] = {}
            for item in names:
                name, source = item if isinstance(item, tuple) else (item, None)
                target = folder / name
                if "*" in str(name) and source is None:
                    self._check_for_pattern(folder, str(name))
                    continue
                if target in taken:
                    both = f"{taken[target]} and {source}" if source else "Two samples"
                    raise InputError(f"{both} would both be written to {target}. Rename one, or leave it out.")
                taken[target] = source
                if source and self.purpose.is_per_file:
                    self._sources[target] = seen_from(self.path, Path(source))
                self._check_target(target)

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
            try:
                names = self.staging.finish()
                for name in names:
                    target = self.path / name
                    if sets_aside:
                        self._set_aside_unless_ours(target)
                    self._check_target(target)
            except InputError as error:
                self._unlock()
                raise InputError(f"{error} Until the next try, the new files are in {self.staging.new}.") from None
            # These go first, so that a kill cannot leave a complete set of new results with old ones among them.
            if self.purpose.is_certain:
                self._remove_stale(set(names))
            for name in names:
                self._move_in(name)

    def remove_if_ours(self, path: Path, of_any_origin: bool = False) -> bool:
        """Only if it was written into this folder for this purpose, and is unchanged."""
        name = path.relative_to(self.path).as_posix()
        own = [mark for mark in marks.recorded(path) if mark.name == name and mark.kind == self.purpose.kind]
        own = [mark for mark in own if of_any_origin or self.purpose.is_in(mark)]
        if not own or marks.of(path) not in own or self.inputs.names(path) or owner_of(path):
            return False
        path.unlink()
        marks.forget(path)
        return True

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
            yield self.staging.new
            self.publish(sets_aside)

    def _set_aside_unless_ours(self, path: Path) -> None:
        if os.path.lexists(path) and not self.purpose.is_in(marks.of(path)):
            whose = _whose(path, self.purpose)
            kept = set_aside(path)
            log.warning(f"{path} {whose}. It is kept as {kept.name}.")

    def _check_target(self, path: Path) -> None:
        mark = marks.of(path)
        # What zerotrain has put into a data folder is not data, so that folder need not be searched.
        is_result = mark is not None and not self.inputs.names(path)
        refuse_if_protected(path, Inputs() if is_result else self.inputs, self._way_out)
        if path.is_dir():
            raise InputError(f"{path} is a folder, where a file is to be written. {self._way_out}.")
        if not os.path.lexists(path):
            parent = next(parent for parent in path.parents if os.path.lexists(parent))
            if not parent.is_dir():
                raise InputError(f"Cannot write to {parent}: it is no folder. {self._way_out}.")
        elif not self.overwrite and not self.purpose.is_in(mark, self._sources.get(path, "")):
            raise in_the_way(path, _whose(path, self.purpose), self._way_out)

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
        left = [path for path in files_under(self.path) if path.relative_to(self.path).as_posix() not in written]
        stale = []
        for path in left:
            if self.remove_if_ours(path):
                stale.append(path)
        for path in stale:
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
                source = self._sources.get(target, "")
                mark = marks.Mark(self.purpose.kind, self.purpose.origin, name, checksum(partial), source)
                marks.put(mark, partial, target)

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


def _digest(values: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True).encode())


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
