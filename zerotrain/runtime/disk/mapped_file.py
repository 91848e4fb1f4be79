"""The system calls on one nameless file that is mapped as a whole. Each failure is an error that names the rank."""

import ctypes
import errno
import mmap
import os
import shutil
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NoReturn

from zerotrain.errors import InputError, TrainingError
from zerotrain.runtime.disk.extents import Extent
from zerotrain.runtime.disk.folder import nameless_file
from zerotrain.utils.sizes import format_size

# Some file systems report no size, or an endless one.
_MOST_BYTES = 2**44
_SYNC_FILE_RANGE_WAIT_BEFORE = 1
_MAP_FAILED = ctypes.c_void_p(-1).value

# Python's own mmap cannot reach past the end of a file.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]


class MappedFile:
    """Byte i of the file is at the address `base + i`, as far as `size`. It closes with its last reference."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder = folder
        self.size = 0
        self._rank = rank
        # After one failure nothing is read any more, so that no half-written state reaches a checkpoint.
        self._failure: str | None = None
        file = nameless_file(folder)
        self._descriptor = file.fileno()
        # The mapping cannot move once tensors point into it, so it is as long as the disk. That takes only addresses.
        self._mapped_bytes = min(shutil.disk_usage(folder).total or _MOST_BYTES, _MOST_BYTES)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.base: int = _libc.mmap(None, self._mapped_bytes, access, mmap.MAP_SHARED, self._descriptor, 0)
        if self.base == _MAP_FAILED:
            file.close()
            raise InputError(
                f"engine.offload_path: a file in {folder} cannot be mapped ({os.strerror(ctypes.get_errno())}). "
                "Name a folder on a local disk, and lift any limit of `ulimit -v`."
            )
        weakref.finalize(self, _close, file, self.base, self._mapped_bytes).atexit = False

    def grow(self, length: int) -> Extent:
        """The disk's blocks are taken now, so that no later write can find it full."""
        free = self._free_bytes()
        try:
            # A call that fails would first fill the disk for every other program.
            if length > free or self.size + length > self._mapped_bytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.posix_fallocate(self._descriptor, self.size, length)
        except OSError as error:
            os.ftruncate(self._descriptor, self.size)
            raise InputError(
                f"rank {self._rank} cannot claim {format_size(length)} more in engine.offload_path, {self.folder} "
                f"({error.strerror}). It holds {format_size(self.size)} there, and {format_size(free)} is free. "
                "Make room, or name another folder. `zerotrain plan` says how much each rank needs in all."
            ) from None
        self.size += length
        return Extent(self.size - length, length)

    def read(self, address: int, extent: Extent) -> None:
        """Into the memory at `address`."""
        rest = _memory(address, extent.length)
        try:
            while rest:
                count = os.preadv(self._descriptor, [rest], extent.stop - len(rest))
                if not count:
                    raise OSError(errno.EIO, "the file has been cut short")
                rest = rest[count:]
        except OSError as error:
            self._fail("read from", error.strerror)
        self._check_earlier_writes()

    def write(self, address: int, extent: Extent) -> None:
        """From the memory at `address` into the page cache. The system takes it to the disk in the background."""
        rest = _memory(address, extent.length)
        try:
            while rest:
                count = os.pwrite(self._descriptor, rest, extent.stop - len(rest))
                rest = rest[count:]
        except OSError as error:
            self._fail("write to", error.strerror)

    def warm(self, extents: Sequence[Extent]) -> None:
        """Read these into the page cache, and copy nothing. POSIX_FADV_WILLNEED would stop after a MiB or so."""
        with Path(os.devnull).open("wb", buffering=0) as nowhere:
            for start, length in extents:
                os.sendfile(nowhere.fileno(), self._descriptor, start, length)

    def release_pages(self) -> None:
        """Those that were used through the mapping leave this process. Their values stay in the file."""
        _libc.madvise(self.base, self.size, mmap.MADV_DONTNEED)

    def _free_bytes(self) -> float:
        """By the descriptor, since the folder may have been moved or removed."""
        usage = os.fstatvfs(self._descriptor)
        return usage.f_bavail * usage.f_frsize if usage.f_blocks else self._mapped_bytes - self.size

    def _check_earlier_writes(self) -> None:
        """The system forgets a page that it could not write, and a read then gives older values with no error.

        It tells of that once, and only if asked. Past the file's end there is no write to wait for.
        """
        failed = _libc.sync_file_range(self._descriptor, self._mapped_bytes, 1, _SYNC_FILE_RANGE_WAIT_BEFORE)
        if failed and ctypes.get_errno() in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            self._fail("write to", os.strerror(ctypes.get_errno()))
        if self._failure:
            raise TrainingError(self._failure)

    def _fail(self, action: str, reason: str | None) -> NoReturn:
        self._failure = (
            f"rank {self._rank} cannot {action} its file in engine.offload_path, {self.folder}: {reason}. "
            "The state there is lost. Check that disk, or name another folder."
        )
        raise TrainingError(self._failure) from None


def _memory(address: int, length: int) -> memoryview:
    return memoryview((ctypes.c_char * length).from_address(address))


def _close(file: BinaryIO, base: int, length: int) -> None:
    _libc.munmap(base, length)
    file.close()
