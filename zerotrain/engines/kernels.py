"""Builds an engine's optimizer kernel once, safely, and loads it quickly from then on."""

import hashlib
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock

from zerotrain.cache import cache_dir
from zerotrain.runtime import console, ranks
from zerotrain.runtime.toolchain import compiler

_loaded: dict[Path, ModuleType] = {}


def kernel_folder(engine: str, version: str) -> Path:
    """Kernels are built for this very CPU, and a cluster's hosts may share the cache."""
    flags = re.search(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    gpu = torch.cuda.get_device_capability() if torch.cuda.is_available() else None
    identity = repr((torch.__version__, sys.version_info[:2], flags and flags[0], gpu))
    return cache_dir("kernels") / f"{engine}-{version}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


def load_kernel(folder: Path, name: str, build: Callable[[], ModuleType]) -> ModuleType | str:
    """The extension `name`, or why it is not available. All ranks must call this, and all get the same kind of answer.

    `build` compiles it with torch's extension loader, and runs only if no earlier build finished.
    """
    kernel = _loaded.get(folder / name) or _load_or_build(folder, name, build)
    if isinstance(kernel, ModuleType):
        _loaded[folder / name] = kernel
    reasons = [reason for reason in ranks.gather(kernel if isinstance(kernel, str) else None) if reason]
    return reasons[0] if reasons else kernel


def _load_or_build(folder: Path, name: str, build: Callable[[], ModuleType]) -> ModuleType | str:
    stamp = folder / f"{name}.built"
    folder.mkdir(exist_ok=True)
    # The system releases this lock when its holder dies. torch's own lock file would stay, and hang the next run.
    with FileLock(folder / f"{name}.lock"):
        library = Path(stamp.read_text()) if stamp.exists() else None
        if library and library.is_file():
            return _import(library)
        if compiler() is None:
            return "no C++ compiler was found"
        console.announce(f"Building the {name} kernel. This happens once, and takes about a minute.")
        shutil.rmtree(folder / name, ignore_errors=True)
        try:
            kernel = _build_in(folder, build)
        except (RuntimeError, OSError, ImportError) as error:
            print(error, file=sys.stderr)
            return f"its build failed ({str(error).splitlines()[0][:200]}; the log has the compiler's output)"
        stamp.write_text(str(kernel.__file__))
        return kernel


def _build_in(folder: Path, build: Callable[[], ModuleType]) -> ModuleType:
    import ninja

    before = dict(os.environ)
    # ninja is installed beside Python, which is not on PATH unless its environment is active.
    os.environ.update(TORCH_EXTENSIONS_DIR=str(folder), PATH=os.environ.get("PATH", "") + os.pathsep + ninja.BIN_DIR)
    try:
        return build()
    finally:
        os.environ.clear()
        os.environ.update(before)


def _import(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(library.name.partition(".")[0], library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
