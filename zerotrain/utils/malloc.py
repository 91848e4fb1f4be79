"""Returns memory that glibc's allocator has freed to the system."""

import ctypes


def give_back_freed_pages() -> None:
    """Also those between blocks that are still in use, which glibc would keep."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)
