"""Writes a safetensors file one tensor at a time. The library's own writer needs them all in host memory at once."""

import json
import math
import os
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash

from zerotrain.errors import InputError
from zerotrain.tensors.raw_bytes import bytes_of
from zerotrain.weights.stored import FLOAT4

# By name, since an older torch lacks some.
_CODES = {
    "torch.float64": "F64",
    "torch.float32": "F32",
    "torch.float16": "F16",
    "torch.bfloat16": "BF16",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e4m3fnuz": "F8_E4M3FNUZ",
    "torch.float8_e5m2": "F8_E5M2",
    "torch.float8_e5m2fnuz": "F8_E5M2FNUZ",
    "torch.float8_e8m0fnu": "F8_E8M0",
    "torch.float4_e2m1fn_x2": FLOAT4,
    "torch.complex64": "C64",
    "torch.int64": "I64",
    "torch.int32": "I32",
    "torch.int16": "I16",
    "torch.int8": "I8",
    "torch.uint64": "U64",
    "torch.uint32": "U32",
    "torch.uint16": "U16",
    "torch.uint8": "U8",
    "torch.bool": "BOOL",
}
_BLOCK_BYTES = 2**22


class Pending(NamedTuple):
    """A tensor that is produced only when its turn comes."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    produce: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Pending":
        return cls(tensor.dtype, tuple(tensor.shape), lambda: tensor)


def check_storable(name: str, dtype: torch.dtype) -> None:
    """Refuse the tensor `name` if safetensors has no such dtype."""
    if str(dtype) not in _CODES:
        instead = "torch.view_as_real(tensor)" if dtype.is_complex else "a plain integer or float tensor"
        raise InputError(
            f"{name} cannot be saved, because safetensors has no {dtype}. Keep it as {instead}. "
            "A buffer that need not be saved can be registered with persistent=False."
        )


def stored_shape(name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape in the file. safetensors counts float4 numbers, where torch counts pairs of them."""
    check_storable(name, dtype)
    if _CODES[str(dtype)] != FLOAT4:
        return shape
    if not shape:
        raise InputError(f"{name} cannot be saved, because safetensors has no scalar {dtype}. Give it the shape (1,).")
    return (*shape[:-1], 2 * shape[-1])


def write_tensors(path: Path, tensors: Mapping[str, Pending], metadata: Mapping[str, str] | None = None) -> str:
    """Write the file through to the disk, and return its checksum."""
    # Widest first, so that every tensor is aligned.
    order = sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    offset = 0
    for key in order:
        dtype, shape, _ = tensors[key]
        end = offset + math.prod(shape) * dtype.itemsize
        shape = stored_shape(key, dtype, shape)
        header[key] = {"dtype": _CODES[str(dtype)], "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    digest = xxhash.xxh3_128()
    # Unbuffered, so that a loader worker that is forked during a background save inherits no bytes to flush.
    with path.open("wb", buffering=0) as file:

        def put(data: bytes | memoryview) -> None:
            digest.update(data)
            rest = memoryview(data)
            while rest:
                rest = rest[file.write(rest) :]

        put(struct.pack("<Q", len(text)) + text)
        for key in order:
            if math.prod(tensors[key].shape):
                put(bytes_of(tensors[key].produce()))
        os.fsync(file.fileno())
    return digest.hexdigest()


def file_checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def sync_to_disk(path: Path) -> None:
    """Make a file's content, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
