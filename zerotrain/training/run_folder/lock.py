"""Holds a run folder against other jobs."""

import contextlib
import errno
import fcntl
import os
import struct
from pathlib import Path
from typing import ClassVar

_NAME = ".lock"
# Linux's `struct flock`: the type, then whence, start, length and process, which are all 0 for the whole file.
_REQUEST = struct.Struct("hhqqi4x")


class RunLock:
    """It lasts until `release`, or until this process dies. Raises `BlockingIOError` if another job has it.

    The lock belongs to one opening of the file, and not to the process. A POSIX lock would be dropped when a hook that
    copies the folder closes the file. The two kinds exclude each other, and both work over NFS.
    """

    _held: ClassVar[set["RunLock"]] = set()

    def __init__(self, folder: Path) -> None:
        self._path = folder / _NAME
        self._descriptor: int | None = None
        self._is_new = False
        self._held.add(self)
        try:
            while not self._take():
                self._close()
        except OSError:
            self.release()
            raise

    def release(self, leave_no_trace: bool = False) -> None:
        if leave_no_trace and self._is_new and self._descriptor is not None:
            with contextlib.suppress(OSError):
                self._path.unlink()
        self._close()
        self._held.discard(self)

    @classmethod
    def release_all(cls) -> None:
        """For a forked child. It shares the opening, and would hold the lock if it outlived a rank that was killed."""
        for lock in list(cls._held):
            lock.release()

    def _take(self) -> bool:
        """False if the job that held the file has removed it meanwhile."""
        self._is_new = not self._path.exists()
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            _lock(self._descriptor)
        except PermissionError:
            # Some file systems report a lock that is taken in this way.
            raise BlockingIOError from None
        try:
            return os.path.samestat(self._path.stat(), os.fstat(self._descriptor))
        except FileNotFoundError:
            return False

    def _close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None


def _lock(descriptor: int) -> None:
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _REQUEST.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        # Some sandboxes lack that kind. This one belongs to the opening too.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


os.register_at_fork(after_in_child=RunLock.release_all)
