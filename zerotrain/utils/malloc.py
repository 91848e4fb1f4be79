"""Returns memory to the system: what glibc's allocator has freed, and pages of mapped files."""

import contextlib
import ctypes
import mmap
import os
from pathlib import Path

# The kernel's page map has 8 bytes for a page. The top three bits say: present, swapped, and a file's.
_ENTRY_BYTES = 8
_ABSENT = 0b000
_OF_A_FILE = 0b101


def page_out(address: int, length: int) -> None:
    """Unmap a file's pages, which then no longer count as this process's. A later use maps them again.

    A range with a page that is in no file, as after a write, stays. MADV_PAGEOUT would need no such care, but it passes
    over the pages that another rank has mapped, and those of a file that has just been written.
    """
    first = address // mmap.PAGESIZE
    count = (address + length - 1) // mmap.PAGESIZE + 1 - first
    if _kinds_of_pages(first, count) - {_ABSENT} == {_OF_A_FILE}:
        start = ctypes.c_void_p(first * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(count * mmap.PAGESIZE), mmap.MADV_DONTNEED)


def _kinds_of_pages(first: int, count: int) -> set[int]:
    # Some sandboxes have no page map.
    with contextlib.suppress(OSError), Path("/proc/self/pagemap").open("rb") as page_map:
        entries = os.pread(page_map.fileno(), count * _ENTRY_BYTES, first * _ENTRY_BYTES)
        if len(entries) == count * _ENTRY_BYTES:
            return {entry >> 61 for entry in memoryview(entries).cast("Q")}
    return set()


def give_back_freed_pages() -> None:
    """Also those between blocks that are still in use, which glibc would keep."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)
