"""Builds an engine's optimizer kernel once, safely, and loads it quickly from then on."""

import hashlib
import importlib.util
import os
import shutil
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock

from zerotrain.runtime import console, devices
from zerotrain.runtime.kernels import cuda_toolkit
from zerotrain.runtime.kernels.toolchain import NO_COMPILER, compiler, processor_flags
from zerotrain.runtime.mesh import ranks
from zerotrain.utils.cache import cache_dir

# A cache of the extensions that this process has loaded.
_loaded: dict[Path, ModuleType] = {}


@dataclass(frozen=True)
class WithCuda:
    """Marks a build that needs the CUDA toolkit."""

    build: Callable[[], ModuleType]

    def __call__(self) -> ModuleType:
        return self.build()


def kernel_folder(engine: str, version: str) -> Path:
    gpu = torch.cuda.get_device_capability() if devices.on_gpu() else None
    identity = repr((torch.__version__, sys.version_info[:2], processor_flags(), gpu))
    return cache_dir("kernels") / f"{engine}-{version}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


def load_kernel(folder: Path, name: str, build: Callable[[], ModuleType]) -> ModuleType | str:
    """The extension `name`, or in one line why it is not available and what to do.

    All ranks must call this, and all get the same kind of answer. `build` compiles it with torch's extension loader,
    and runs only if no earlier build finished.
    """
    kernel = _loaded.get(folder / name) or _load_or_build(folder, name, build)
    if isinstance(kernel, ModuleType):
        _loaded[folder / name] = kernel
    own_reason = kernel if isinstance(kernel, str) else None
    for reason in ranks.all_gather_object(own_reason):
        if reason:
            return reason
    return kernel


def _load_or_build(folder: Path, name: str, build: Callable[[], ModuleType]) -> ModuleType | str:
    stamp = folder / f"{name}.built"
    folder.mkdir(exist_ok=True)
    # The system releases this lock when its holder dies. torch's own lock file would stay, and hang the next run.
    with FileLock(folder / f"{name}.lock"):
        if stamp.exists():
            library = Path(stamp.read_text())
            if library.is_file():
                return _import(library)
        if compiler() is None:
            return NO_COMPILER
        if isinstance(build, WithCuda):
            problem = cuda_toolkit.problem()
            if problem:
                return f"{problem} ({cuda_toolkit.way_out()})"
        console.announce(f"Building the {name} kernel. This happens once, and takes about a minute.")
        shutil.rmtree(folder / name, ignore_errors=True)
        try:
            kernel = _build_in(folder, name, build)
        except Exception:  # The engines' builders share no narrower class.
            # A job that is refused ends before it has a log of its own.
            (folder / f"{name}.log").write_text(traceback.format_exc())
            return f"its build failed (the compiler's output is in {folder / name}.log)"
        stamp.write_text(str(kernel.__file__))
        return kernel


def _build_in(folder: Path, name: str, build: Callable[[], ModuleType]) -> ModuleType:
    import ninja

    before = dict(os.environ)
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    # ninja is installed beside Python, which is not on PATH unless its environment is active.
    os.environ["PATH"] = os.environ.get("PATH", "") + os.pathsep + ninja.BIN_DIR
    try:
        if isinstance(build, WithCuda):
            os.environ.update(cuda_toolkit.search_paths(folder / f"{name}.links"))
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
