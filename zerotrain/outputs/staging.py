"""The hidden folder that results are first written into, by code that chooses their names itself."""

import contextlib
import itertools
import logging
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from zerotrain.errors import InputError
from zerotrain.inputs.opened import before_each_open
from zerotrain.outputs.files import checksum, file_name

log = logging.getLogger(__name__)


class Staging:
    """Files are written into `new`. One that is about to be written over is kept, as it may be another sample's."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # It is called as the output folder is, since a writer may name an archive after that.
        self.new = root / "new" / (root.parent.name or "results")
        self._earlier = root / "earlier"
        # Code that reads a file and writes it again is only changing it.
        self._read: set[Path] = set()

    def clear(self) -> None:
        """A killed command leaves its files behind."""
        for folder in (self.new.parent, self._earlier):
            if folder.exists():
                shutil.rmtree(folder)
        self.new.mkdir(parents=True)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Each process that writes does so within this."""
        with before_each_open(self._before_open):
            yield

    def finish(self) -> list[str]:
        """The names of all new files. Those that were written over are among them, as NAME~1, NAME~2 and so on."""
        # Native code opens files unseen.
        for path in self.new.parent.iterdir():
            if path != self.new:
                raise self._outside(path)
        kept = []
        for version in sorted(self._earlier.glob("*")):
            for name in _names_in(version):
                other = self._keep_if_different(version / name, self.new / name)
                if other:
                    kept.append((name, other.name))
        if kept:
            name, other_name = kept[0]
            log.warning(f"Several samples gave the file name {name}. The earlier ones got such names as {other_name}.")
        return _names_in(self.new)

    def _before_open(self, given: str, flags: int) -> None:
        if not given.startswith(f"{self.root}{os.sep}"):
            return
        path = Path(os.path.normpath(given))
        if not flags & (os.O_WRONLY | os.O_RDWR):
            self._read.add(path)
        elif self.new not in path.parents:
            raise self._outside(path)
        elif path in self._read:
            self._read.remove(path)
        elif flags & os.O_TRUNC and path.is_file():
            earlier = self._earlier / f"{time.time_ns()}-{os.getpid()}" / path.relative_to(self.new)
            earlier.parent.mkdir(parents=True)
            # Another rank may have been quicker.
            with contextlib.suppress(FileNotFoundError):
                path.rename(earlier)

    def _outside(self, path: Path) -> InputError:
        name = os.path.relpath(path, self.new)
        return InputError(f"A result has the name {name}, which leads out of its folder. Give it a plain file name.")

    def _keep_if_different(self, earlier: Path, last: Path) -> Path | None:
        if not last.is_file() or not earlier.stat().st_size or checksum(earlier) == checksum(last):
            return None
        names = (last.with_name(file_name(f"{last.stem}~{number}", last.suffix)) for number in itertools.count(1))
        return earlier.rename(next(name for name in names if not name.exists()))


def _names_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)
