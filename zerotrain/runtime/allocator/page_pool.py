"""Builds and loads page_pool.cpp, an allocator that keeps torch's freed host pages without raising the peak."""

import ctypes
import functools
import platform
import subprocess
from pathlib import Path

import torch

from zerotrain.errors import InputError
from zerotrain.runtime import console
from zerotrain.runtime.kernels import toolchain
from zerotrain.utils.cache import built_once

_SOURCE = Path(__file__).with_suffix(".cpp")


class _NoCompilerError(Exception):
    """A pool that another host built into a shared cache still loads."""


def use(active: bool) -> None:
    """Start or stop pooling. Where the pool cannot be built, torch's own allocator stays, which is only slower."""
    was_asked_for = _library.cache_info().currsize > 0
    if not active and not was_asked_for:
        return
    library = _library()
    if library is not None:
        library.use_page_pool(active)


@functools.cache
def _library() -> ctypes.CDLL | None:
    identity = torch.__version__, platform.machine(), platform.libc_ver(), _SOURCE.read_bytes()
    try:
        return ctypes.CDLL(str(built_once("page_pool", identity, ".so", _build)))
    except _NoCompilerError:
        return None
    except (InputError, OSError, subprocess.CalledProcessError) as error:
        reason = "its build failed" if isinstance(error, subprocess.CalledProcessError) else error
        console.announce(f'warning: no page pool ({reason}), so engine.allocator works as "lean", which is slower.')
        return None


def _build(path: Path) -> None:
    compiler = toolchain.compiler()
    if compiler is None:
        raise _NoCompilerError
    console.announce("Building the page pool. This happens once, and takes a few seconds.")
    # In conda's torch this is a link, and the headers lie beside the library that it leads to.
    root = (Path(torch.__file__).parent / "lib" / "libc10.so").resolve().parent.parent
    flags = ["-O2", "-std=c++20", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"]
    files = [f"-I{root / 'include'}", str(_SOURCE), f"-L{root / 'lib'}", "-lc10", "-o", str(path)]
    subprocess.run([compiler, *flags, *files], check=True, capture_output=True)
