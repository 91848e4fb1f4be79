"""HybridAdam, on ColossalAI's own compiled kernels."""

import platform
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import colossalai
from colossalai.kernel.extensions import CpuAdamArmExtension, CpuAdamX86Extension, FusedOptimizerCudaExtension
from colossalai.kernel.kernel_loader import CPUAdamLoader, FusedOptimizerLoader
from colossalai.nn.optimizer import HybridAdam

from zerotrain.engine.backends.contract import Kernel
from zerotrain.engine.backends.patching import patch
from zerotrain.runtime import devices
from zerotrain.runtime.kernels import building

# The x86 kernel includes these CUDA headers, yet uses only the type __half from them.
_STAND_IN_HEADERS = {
    "cublas_v2.h": "",
    "cuda.h": "",
    "cuda_runtime_api.h": "",
    "cuda_fp16.h": "#pragma once\n#include <c10/util/Half.h>\nusing __half = c10::Half;\n",
}


def hybrid_adam() -> Kernel:
    return Kernel(HybridAdam, "adamw_mode", provide_kernels())


def provide_kernels() -> str | None:
    """Give HybridAdam its kernels, or return why that cannot be."""
    # It needs both on a GPU. Without a toolkit the first fails at once, which spares the minute of the second.
    problem = provide_cuda_kernel() if devices.on_gpu() else None
    return problem or provide_cpu_kernel()


def provide_cpu_kernel() -> str | None:
    return _provide(CPUAdamLoader, "cpu_adam", _build_cpu_kernel)


def provide_cuda_kernel() -> str | None:
    return _provide(FusedOptimizerLoader, "fused_optim", building.WithCuda(_build_cuda_kernel))


def _folder() -> Path:
    return building.kernel_folder("colossalai", colossalai.__version__)


def _provide(loader: Any, name: str, build: Callable[[], ModuleType]) -> str | None:
    """Register the kernel with one of ColossalAI's loaders, or return why that cannot be."""
    kernel = building.load_kernel(_folder(), name, build)
    if isinstance(kernel, str):
        return kernel

    class Built:
        priority = 1

        def is_available(self) -> bool:
            return True

        def assert_compatible(self) -> None:
            """It has been loaded already."""

        def load(self) -> Any:
            return kernel

    patch(loader, "REGISTRY", [Built])
    return None


def _build_cpu_kernel() -> ModuleType:
    from torch.utils.cpp_extension import load

    headers = _folder() / "include"
    headers.mkdir(exist_ok=True)
    for header, text in _STAND_IN_HEADERS.items():
        (headers / header).write_text(text)
    extension = CpuAdamX86Extension() if platform.machine() == "x86_64" else CpuAdamArmExtension()
    return load(
        "cpu_adam",
        extension.sources_files(),
        extra_include_paths=[str(headers), extension.csrc_abs_path("")],
        extra_cflags=["-O3", "-fopenmp", "-march=native"],
    )


def _build_cuda_kernel() -> ModuleType:
    from torch.utils.cpp_extension import load

    extension = FusedOptimizerCudaExtension()
    return load(
        "fused_optim",
        extension.sources_files(),
        extra_include_paths=extension.include_dirs(),
        extra_cflags=["-O3", *extension.version_dependent_macros],
        extra_cuda_cflags=["-O3", *extension.version_dependent_macros],
    )
