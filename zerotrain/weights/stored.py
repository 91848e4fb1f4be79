"""Tensors by name that are read only when they are asked for."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import KIB, Limit, size_of
from zerotrain.utils.malloc import page_out

FLOAT4 = "F4"
# Looking for a prefix costs the square of a name's length.
TENSOR_NAME = Limit("the name of a tensor", KIB)


class Stored(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]
    # If it lies in flat tensors that may map files: views of those, which end to end make it up.
    parts: tuple[torch.Tensor, ...] = ()

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Stored":
        return cls(tuple(tensor.shape), tensor.detach)

    @classmethod
    def of_parts(cls, shape: Sequence[int], partitions: Sequence[torch.Tensor], start: int = 0) -> "Stored":
        """The tensor that begins at `start` when the partitions are laid end to end."""
        length = math.prod(shape)
        parts = tuple(views_of(partitions, start, start + length))
        if min(shape, default=0) < 0 or sum(map(len, parts)) < length:
            raise ValueError("the optimizer's files are too short")
        return cls(tuple(shape), lambda: torch.cat(parts).view(tuple(shape)), parts)

    def span(self, start: int, stop: int) -> torch.Tensor:
        """A copy of a range of the flattened tensor. No other part of a mapped file is touched, and none stays."""
        views = views_of(self.parts or [self.read().reshape(-1)], start, stop)
        values = torch.cat(views)
        for view in views if self.parts else ():
            page_out(view.data_ptr(), view.nbytes)
        return values


def views_of(partitions: Sequence[torch.Tensor], start: int, stop: int) -> list[torch.Tensor]:
    """Of a range of what the partitions are when laid end to end. There is at least one, for the type."""
    views = []
    for partition in partitions:
        if stop > 0 and start < len(partition):
            views.append(partition.detach()[max(start, 0) : stop])
        start -= len(partition)
        stop -= len(partition)
    return views or [partitions[0].detach()[:0]]


@dataclass(eq=False)
class Tensors(Mapping[str, torch.Tensor]):
    """`beside` is what else the file holds, and `versions` tell `load_state_dict` which layout each module had."""

    stored: dict[str, Stored]
    beside: Mapping[str, Any] = field(default_factory=dict)
    versions: Any = None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: stored.shape for name, stored in self.stored.items()}

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.stored[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


class SafetensorsFile:
    """Its shapes are torch's, which count float4 numbers in pairs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._explained():
            size_of(path)
            # Mapped pages would count as this process's memory.
            self._file = safe_open(path, "pt", backend="pread")

    def tensors(self) -> Tensors:
        stored = {key: Stored(self._shape(key), functools.partial(self._whole, key)) for key in self._file.keys()}  # noqa: SIM118
        TENSOR_NAME.check(max(map(len, stored), default=0), f"A name in {self.path}")
        return Tensors(stored, self._file.metadata() or {})

    def rows(self, key: str, start: int, stop: int) -> torch.Tensor:
        with self._explained():
            if self._is_float4(key):
                return self._whole(key)[start:stop]
            return self._file.get_slice(key)[start:stop]

    def _shape(self, key: str) -> tuple[int, ...]:
        shape = self._file.get_slice(key).get_shape()
        if self._is_float4(key):
            return (*shape[:-1], shape[-1] // 2)
        return tuple(shape)

    def _whole(self, key: str) -> torch.Tensor:
        # safetensors 0.8 reads float4 only whole, and only from a mapped file.
        with self._explained():
            file = safe_open(self.path, "pt") if self._is_float4(key) else self._file
            return file.get_tensor(key)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, OSError, IndexError, ValueError) as error:
            raise InputError(f"{self.path} is not a whole safetensors file: {error}") from None

    def _is_float4(self, key: str) -> bool:
        return self._file.get_slice(key).get_dtype() == FLOAT4
