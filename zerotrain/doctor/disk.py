"""Whether a folder can serve as `engine.offload_path`, and how fast it is."""

import os
import shutil
import time

from zerotrain.doctor.finding import Finding
from zerotrain.errors import InputError
from zerotrain.runtime.disk.folder import nameless_file, offload_folder
from zerotrain.utils.sizes import format_size

_CHECK = "offload_path"
_BLOCK_BYTES = 64 * 2**20
# The trial ends after this much, or after this long.
_MOST_BYTES = 2**30
_SECONDS = 3.0
# In bytes a second. A SATA SSD is just above it, and a spinning disk or a gigabit network far below.
_SLOW = 300 * 2**20


def check_offload_path(path: str) -> Finding:
    try:
        folder = offload_folder(path)
        with nameless_file(folder) as file:
            free = shutil.disk_usage(folder).free
            writing, reading = _speeds(file.fileno(), min(_MOST_BYTES, free // 2 or _MOST_BYTES))
    except InputError as error:
        return Finding(_CHECK, "failed", str(error))
    except OSError as error:
        return Finding(_CHECK, "failed", f"{path}: {error.strerror}", "Make room, or name another folder.")
    detail = f"{folder} writes {writing / 2**20:,.0f} and reads {reading / 2**20:,.0f} MiB/s, {format_size(free)} free"
    if min(writing, reading) < _SLOW:
        return Finding(_CHECK, "warning", f"{detail}, so steps will wait for it", "Name a folder on a local NVMe disk.")
    return Finding(_CHECK, "ok", detail)


def _speeds(descriptor: int, most: int) -> tuple[float, float]:
    """In bytes a second, past the page cache. The bytes are random, since a file system may compress."""
    block = bytearray(os.urandom(_BLOCK_BYTES))
    os.posix_fallocate(descriptor, 0, most)
    written = 0
    started = time.perf_counter()
    while written < most and time.perf_counter() - started < _SECONDS:
        written += os.pwrite(descriptor, block, written)
        os.fdatasync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    writing = written / (time.perf_counter() - started)
    started = time.perf_counter()
    for offset in range(0, written, _BLOCK_BYTES):
        os.preadv(descriptor, [block], offset)
        os.posix_fadvise(descriptor, offset, _BLOCK_BYTES, os.POSIX_FADV_DONTNEED)
    return writing, written / (time.perf_counter() - started)
