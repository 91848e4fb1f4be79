"""Reads runs of tensors by name from a checkpoint, a safetensors file or a .pth file."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from zerotrain.checkpoint.manifest import Manifest
from zerotrain.checkpoint.snapshot import EMA, MASK, WEIGHT
from zerotrain.checkpoint.tensor_file import FLOAT4
from zerotrain.checkpoint.torch_file import read_torch_file
from zerotrain.config.patterns import uncompiled
from zerotrain.errors import InputError


def masks_file(weights: Path) -> Path:
    """Masks go beside exported weights, so that those still load with strict=True."""
    return weights.with_suffix(".masks.safetensors")


class _TensorFile:
    """A safetensors file. Its shapes are torch's, which count float4 numbers in pairs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # Mapped pages would count as this process's memory.
            self._file = safe_open(path, "pt", backend="pread")
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is not a whole safetensors file: {error}") from None

    def keys(self) -> list[str]:
        return self._file.keys()

    def shape(self, key: str) -> tuple[int, ...]:
        shape = self._file.get_slice(key).get_shape()
        return (*shape[:-1], shape[-1] // 2) if self._is_float4(key) else tuple(shape)

    def whole(self, key: str) -> torch.Tensor:
        # safetensors 0.8 reads float4 only whole, and only from a mapped file.
        return (safe_open(self.path, "pt") if self._is_float4(key) else self._file).get_tensor(key)

    def rows(self, key: str, start: int, stop: int) -> torch.Tensor:
        return (self.whole(key) if self._is_float4(key) else self._file.get_slice(key))[start:stop]

    def _is_float4(self, key: str) -> bool:
        return self._file.get_slice(key).get_dtype() == FLOAT4


class Source(ABC):
    path: Path
    shapes: dict[str, tuple[int, ...]]

    @abstractmethod
    def has(self, name: str, kind: str) -> bool: ...

    @abstractmethod
    def read(self, name: str, kind: str, start: int, stop: int) -> torch.Tensor:
        """A run of the flattened tensor."""


class CheckpointSource(Source):
    """With `ema`, an entry's moving average stands in for its weight."""

    def __init__(self, folder: Path, manifest: Manifest, ema: bool = False) -> None:
        self.path, self.manifest, self._ema = folder, manifest, ema
        if ema and not self.has_average():
            raise InputError(
                f"{folder} holds no moving average. Leave out --ema, or train with ema = dict(decay=0.999)."
            )
        self.first_names = {
            uncompiled(other): name for name, e in manifest.entries.items() for other in (name, *e["aliases"])
        }
        self.shapes = {other: tuple(manifest.entries[name]["shape"]) for other, name in self.first_names.items()}
        self._files: dict[str, _TensorFile] = {}
        self._pieces: dict[str, list[tuple[str, int, int]]] = {}
        for file, record in manifest.files.items():
            for key, (start, stop) in record["pieces"].items():
                self._pieces.setdefault(key, []).append((file, start, stop))

    def has(self, name: str, kind: str) -> bool:
        return name in self.shapes and kind in self._entry(name)["kinds"]

    def has_average(self) -> bool:
        return any(EMA in entry["kinds"] for entry in self.manifest.entries.values())

    def has_changed(self, name: str) -> bool:
        """Whether the run made this entry, or gave it another shape or type."""
        return bool(self._entry(name).get("changed"))

    def kinds(self, name: str) -> list[str]:
        return list(self._entry(name)["kinds"])

    def optimizer(self, name: str) -> Any:
        """The optimizer's state for one parameter as `split_tensors` left it, or None."""
        return self._entry(name).get("optimizer")

    def shape(self, name: str, kind: str) -> tuple[int, ...]:
        return tuple(self._entry(name)["kinds"][kind]["shape"])

    def dtype(self, name: str, kind: str) -> torch.dtype:
        stored = self._entry(name)["kinds"][self._standing_for(name, kind)]["dtype"]
        if not hasattr(torch, stored):
            raise InputError(
                f"{self.path} holds {name} as {stored}, which torch {torch.__version__} lacks. Upgrade it."
            )
        return getattr(torch, stored)

    def read(self, name: str, kind: str, start: int, stop: int) -> torch.Tensor:
        key = f"{self._standing_for(name, kind)}/{self.first_names[name]}"
        run = torch.empty(stop - start, dtype=self.dtype(name, kind))
        for file, first, last in self._pieces.get(key, ()):
            low, high = max(start, first), min(stop, last)
            if low < high:
                if file not in self._files:
                    self._files[file] = _TensorFile(self.path / file)
                run[low - start : high - start] = self._files[file].rows(key, low - first, high - first)
        return run

    def whole(self, name: str, kind: str) -> torch.Tensor:
        shape = self.shape(name, kind)
        return self.read(name, kind, 0, math.prod(shape)).view(shape)

    def _standing_for(self, name: str, kind: str) -> str:
        return EMA if self._ema and kind == WEIGHT and self.has(name, EMA) else kind

    def _entry(self, name: str) -> dict[str, Any]:
        return self.manifest.entries[self.first_names[name]]


class FileSource(Source):
    """Plain weights, and the masks beside them if there are any."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.suffix == ".safetensors":
            file = _TensorFile(path)
            shapes = {key: file.shape(key) for key in file.keys()}  # noqa: SIM118
            self._get: Callable[[str], torch.Tensor] = file.whole
        else:
            tensors = read_torch_file(path, skip_objects=False)
            shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
            self._get = tensors.__getitem__
        self._keys = {uncompiled(key): key for key in shapes}
        self.shapes = {name: shapes[key] for name, key in self._keys.items()}
        self._masks = _TensorFile(masks_file(path)) if masks_file(path).exists() else None

    def drop_prefix(self, prefix: str) -> None:
        if all(name.startswith(prefix) for name in self.shapes):
            self._keys = {name.removeprefix(prefix): key for name, key in self._keys.items()}
            self.shapes = {name.removeprefix(prefix): shape for name, shape in self.shapes.items()}

    def has(self, name: str, kind: str) -> bool:
        if kind == MASK:
            return self._masks is not None and self._keys.get(name) in self._masks.keys()  # noqa: SIM118
        return kind == WEIGHT and name in self.shapes

    def read(self, name: str, kind: str, start: int, stop: int) -> torch.Tensor:
        tensor = (self._masks.whole if self._masks and kind == MASK else self._get)(self._keys[name])
        return tensor.detach().reshape(-1)[start:stop]


def read_state_dict(path: Path) -> dict[str, torch.Tensor]:
    """The tensors of someone else's .safetensors or torch file, by name. No code from the file runs.

    A torch file may hold them bare or under a key such as `state_dict`. Whatever else it holds is passed over.
    """
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    if path.suffix != ".safetensors":
        return read_torch_file(path, skip_objects=True)
    file = _TensorFile(path)
    return {key: file.whole(key) for key in file.keys()}  # noqa: SIM118
