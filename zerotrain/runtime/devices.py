"""The one place that decides what a rank computes on: a GPU if torch sees one, and otherwise the CPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def on_gpu() -> bool:
    return torch.cuda.is_available()


def count() -> int:
    """The GPUs that this process can use."""
    return torch.cuda.device_count() if on_gpu() else 0


def current() -> torch.device:
    if on_gpu():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def name() -> str:
    return torch.cuda.get_device_name() if on_gpu() else "cpu"


def as_default(wanted: bool) -> contextlib.AbstractContextManager[object]:
    """If `wanted`, tensors that name no device are made on the GPU."""
    if wanted and on_gpu():
        return current()
    return contextlib.nullcontext()


def synchronize() -> None:
    """Wait for the device, so that a clock reads what it has done."""
    if on_gpu():
        torch.cuda.synchronize()


def set_arithmetic(tf32: bool | None, cudnn_benchmark: bool | None) -> dict[str, bool]:
    """Set both switches, and return what holds. None is off, unless the program has turned that switch on in torch."""
    _allow_tf32(_allows_tf32() if tf32 is None else tf32)
    if cudnn_benchmark is not None:
        torch.backends.cudnn.benchmark = cudnn_benchmark
    return {"tf32": _allows_tf32(), "cudnn_benchmark": bool(torch.backends.cudnn.benchmark)}


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    before = _allows_tf32()
    _allow_tf32(False)
    try:
        yield
    finally:
        _allow_tf32(before)


@contextlib.contextmanager
def arithmetic_kept() -> Iterator[None]:
    """Put the switches of TF32 and of cuDNN's benchmark back afterwards."""
    cudnn: Any = torch.backends.cudnn
    convolution_tf32 = _convolutions_allow_tf32()
    matmul_tf32 = _allows_tf32()
    benchmark = cudnn.benchmark
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = matmul_tf32
        cudnn.allow_tf32 = convolution_tf32
        cudnn.benchmark = benchmark


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # Once a program has used torch's newer name, reading the older one is an error.
    if hasattr(torch.backends, "fp32_precision"):
        return matmul.fp32_precision == "tf32"
    return matmul.allow_tf32


def _convolutions_allow_tf32() -> bool:
    cudnn: Any = torch.backends.cudnn
    if hasattr(cudnn, "conv"):
        return cudnn.conv.fp32_precision == "tf32"
    return cudnn.allow_tf32


def _allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed
