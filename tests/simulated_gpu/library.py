"""Builds and loads the simulator's C++ half. Building imports no torch."""

import ctypes
import functools
import importlib.metadata
import importlib.util
import subprocess
from pathlib import Path

from zerotrain.runtime.kernels.toolchain import compiler
from zerotrain.utils.cache import built_once

_HERE = Path(__file__).resolve().parent


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def obstacle():
    """Why the simulator cannot run here, or None."""
    if (_torch_folder() / "lib" / "libtorch_cuda.so").exists():
        return "the simulated GPU needs a CPU-only build of torch, as a CUDA build has claimed the device"
    return None if compiler() else "the simulated GPU needs a C++ compiler"


def build():
    def compile_to(path):
        root = _torch_folder()
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", root / "include", f"-L{root / 'lib'}"]
        subprocess.run([compiler(), *flags, _HERE / "device.cpp", "-lc10", "-ltorch_cpu", "-o", path], check=True)

    sources = [path.read_bytes() for path in sorted(_HERE.iterdir()) if path.suffix in (".cpp", ".h")]
    return built_once("simulated_gpu", (importlib.metadata.version("torch"), sources), ".so", compile_to)


@functools.cache
def load():
    """Call it once torch is imported."""
    loaded = ctypes.CDLL(str(build()))
    loaded.resize_storage.argtypes = ctypes.c_void_p, ctypes.c_size_t
    return loaded
