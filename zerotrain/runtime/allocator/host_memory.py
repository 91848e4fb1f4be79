"""How this process gets memory from the system, and how much it holds."""

import ctypes
import os
import re
from pathlib import Path

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
# Larger tensors would fragment the heap, by a fifth of a run's peak. The pool takes them from the same size.
LEAN_HEAP_BELOW = 2**17


def prefer_huge_pages() -> None:
    """Make torch ask for huge pages, so that fresh tensors fault in faster. It reads this at its first allocation."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def forget_huge_pages() -> None:
    """For a new process that is to allocate as any other program would."""
    os.environ.pop("THP_MEM_ALLOC_ENABLE", None)


def tune_allocator(mode: str) -> None:
    """Mode "lean" gives freed tensors back to the system at once; "fast" keeps their pages for the next ones.

    Mode "pool" is "lean", except that torch keeps freed pages as far as that does not raise the peak.
    glibc's default does some of each, and then hides what sharding saves. A user's own MALLOC_ settings win.
    """
    # These import torch, which must wait until the cores have been shared out.
    from zerotrain.runtime import devices
    from zerotrain.runtime.allocator import page_pool

    page_pool.use(mode == "pool" and not devices.on_gpu())
    libc = ctypes.CDLL(None)
    user_has_tuned = "MALLOC_MMAP_THRESHOLD_" in os.environ or "MALLOC_TRIM_THRESHOLD_" in os.environ
    if user_has_tuned or not hasattr(libc, "mallopt"):
        return
    if mode == "fast":
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
    else:
        libc.mallopt(_M_MMAP_THRESHOLD, LEAN_HEAP_BELOW if mode == "lean" else 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 16 * 2**20)


def resident_bytes() -> int:
    return _status_bytes("VmRSS")


def peak_resident_bytes() -> int:
    return _status_bytes("VmHWM")


def _status_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(match[1]) * 1024 if match else 0
