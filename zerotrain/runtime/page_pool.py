"""Builds and loads page_pool.cpp, an allocator that keeps torch's freed host pages without raising the peak."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

from zerotrain.cache import cache_dir

log = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_suffix(".cpp")


def use(active: bool) -> None:
    """Start or stop pooling. Where the pool cannot be built, torch's own allocator stays, which is only slower."""
    if (active or _library.cache_info().currsize) and (library := _library()):
        library.use_page_pool(active)


@functools.cache
def _library() -> ctypes.CDLL | None:
    identity = repr((torch.__version__, platform.machine(), platform.libc_ver(), _SOURCE.read_bytes()))
    try:
        path = cache_dir("kernels") / f"page_pool-{hashlib.sha256(identity.encode()).hexdigest()[:12]}.so"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                _build(path)
        return ctypes.CDLL(str(path))
    except (OSError, subprocess.CalledProcessError) as error:
        log.debug(f'engine.allocator is "lean", as the page pool cannot be built: {error}')
        return None


def _build(path: Path) -> None:
    root, partial = Path(torch.__file__).parent, path.with_suffix(".partial")
    flags = ["-O2", "-std=c++20", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"]
    files = [f"-I{root / 'include'}", str(_SOURCE), f"-L{root / 'lib'}", "-lc10", "-o", str(partial)]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *files], check=True, capture_output=True)
    partial.rename(path)
