"""Returns memory to the system: what glibc's allocator has freed, and pages of mapped files."""

import ctypes
import mmap

_MADV_PAGEOUT = 21


def page_out(address: int, length: int) -> None:
    """They no longer count as this process's. Nothing is lost, since a later use reads them again."""
    lead = address % mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address - lead), ctypes.c_size_t(length + lead), _MADV_PAGEOUT)


def give_back_freed_pages() -> None:
    """Also those between blocks that are still in use, which glibc would keep."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)
