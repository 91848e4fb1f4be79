"""The fast forms of the update: C++ on a CPU, and Triton on a GPU."""

import ctypes
import functools
import importlib
import platform
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from zerotrain.engine.optim.eight_bit import portable
from zerotrain.engine.optim.eight_bit.portable import Codes, Numbers
from zerotrain.errors import InputError, require
from zerotrain.runtime.kernels import toolchain
from zerotrain.utils.cache import built_once

Update = Callable[[Tensor, Tensor, Codes, Codes, Numbers, int], None]

_SOURCE = Path(__file__).with_name("kernel.cpp")
# Without contraction, every CPU rounds alike, and replicas on unlike hosts stay equal.
_FLAGS = "-O3 -march=native -ffp-contract=off -fno-math-errno -ffinite-math-only -fno-signed-zeros -fopenmp -std=c++17"


@functools.cache
def fast_update(device: torch.device) -> Update | str:
    """The kernel if it runs here and agrees with the portable update, or else why not."""
    try:
        update = _compiled() if device.type == "cpu" else from_triton()
        if agrees(update, device):
            return update
        return "its results differ from the portable update's"
    except Exception as error:  # The compilers and the driver share no narrower class.
        return str(error).strip().partition("\n")[0] or type(error).__name__


def from_triton() -> Update:
    require("triton", "triton")
    return importlib.import_module("zerotrain.engine.optim.eight_bit.triton_kernel").update


def agrees(update: Update, device: torch.device) -> bool:
    def outcome(step: Update) -> Tensor:
        weight, *gradients = torch.randn(4, 1200, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
        first = Codes.zeros(weight, 37, torch.int8)
        second = Codes.zeros(weight, 37, torch.uint8)
        for phase, gradient in zip((0, 2**31, 2**32 - 1), gradients, strict=True):
            step(weight, gradient, first, second, Numbers(0.5, 0.1, 0.9, 0.8, 0.2, 0.7, 0.3, 0.1, 1.5, 0.01), phase)
        return torch.cat([weight, first.read(), second.read()])

    # Rounding may tip a rare code the other way.
    return bool(torch.isclose(outcome(update), outcome(portable.update), 1e-4, 1e-6).float().mean() > 0.99)


def _compiled() -> Update:
    identity = platform.machine(), platform.libc_ver(), toolchain.processor_flags(), _FLAGS, _SOURCE.read_bytes()
    kernel = ctypes.CDLL(str(built_once("eight_bit", identity, ".so", _build))).update
    kernel.argtypes = [ctypes.c_int64] * 2 + [ctypes.c_void_p] * 7 + [ctypes.c_uint32, ctypes.c_int]

    def update(weight: Tensor, gradient: Tensor, first: Codes, second: Codes, numbers: Numbers, phase: int) -> None:
        tensors = weight, gradient.contiguous(), first.codes, second.codes, first.sizes, second.sizes
        packed = (ctypes.c_float * len(numbers))(*numbers)
        kernel(len(weight), first.lead, *(t.data_ptr() for t in tensors), packed, phase, torch.get_num_threads())

    return update


def _build(path: Path) -> None:
    compiler = toolchain.compiler()
    if compiler is None:
        raise InputError(toolchain.NO_COMPILER)
    command = [compiler, *_FLAGS.split(), "-shared", "-fPIC", str(_SOURCE), "-o", str(path)]
    built = subprocess.run(command, capture_output=True, text=True, check=False)
    if built.returncode:
        raise InputError(f"its build failed with {built.stderr}")
