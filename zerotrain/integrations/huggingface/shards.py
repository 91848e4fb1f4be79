"""Writes a transformers model's weight files as `save_pretrained` lays them out, a tensor at a time."""

import functools
import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zerotrain.checkpoint.tensor_file import Pending, write_tensors
from zerotrain.errors import require

SHARD_BYTES = 5 * 10**9
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_BLOCK = re.compile(r".*?\.\d+\.")


class Shards:
    """`tensors` are under the names that they have in `model`, which is only asked how its files lay them out."""

    def __init__(self, model: Any, tensors: Mapping[str, Pending]) -> None:
        shards: list[dict[str, Pending]] = [{}]
        room = SHARD_BYTES
        for name, pending in _in_the_files_layout(model, tensors).items():
            if shards[-1] and _bytes(pending) > room:
                shards.append({})
                room = SHARD_BYTES
            shards[-1][name] = pending
            room -= _bytes(pending)
        names = [f"model-{i + 1:05d}-of-{len(shards):05d}.safetensors" for i in range(len(shards))]
        self._files = dict(zip(names if len(shards) > 1 else [_SINGLE], shards, strict=True))

    @property
    def file_names(self) -> list[str]:
        return [*self._files, _INDEX] if len(self._files) > 1 else [_SINGLE]

    def write(self, folder: Path) -> None:
        for file, tensors in self._files.items():
            write_tensors(folder / file, tensors)
        if len(self._files) > 1:
            total = sum(_bytes(pending) for tensors in self._files.values() for pending in tensors.values())
            places = {name: file for file, tensors in self._files.items() for name in tensors}
            index = {"metadata": {"total_size": total}, "weight_map": places}
            (folder / _INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _bytes(pending: Pending) -> int:
    return math.prod(pending.shape) * pending.dtype.itemsize


def _in_the_files_layout(model: Any, tensors: Mapping[str, Pending]) -> dict[str, Pending]:
    """The library renames, joins and splits tensors as it loads, and other programs know only the files' layout."""
    revert: Callable[[dict[str, Tensor]], dict[str, Tensor]] = functools.partial(
        require("transformers.core_model_loading", "huggingface").revert_weight_conversion, model
    )
    # Only tensors of one block are ever joined.
    blocks: dict[str, list[str]] = {}
    for name in tensors:
        block = _BLOCK.match(name)
        blocks.setdefault(block[0] if block else "", []).append(name)
    held: dict[tuple[str, ...], dict[str, Tensor]] = {}

    def converted(inputs: tuple[str, ...], name: str) -> Tensor:
        if inputs not in held:
            held.clear()
            held[inputs] = revert({each: tensors[each].produce() for each in inputs})
        return held[inputs][name]

    laid_out = {}
    for names in blocks.values():
        hollow = {name: torch.empty(tensors[name].shape, dtype=tensors[name].dtype, device="meta") for name in names}
        outputs = revert(dict(hollow))
        kept = {id(tensor) for tensor in outputs.values()}
        unchanged = {id(tensor): name for name, tensor in hollow.items() if id(tensor) in kept}
        inputs = tuple(name for name, tensor in hollow.items() if id(tensor) not in kept)
        for name, tensor in outputs.items():
            if id(tensor) in unchanged:
                laid_out[name] = tensors[unchanged[id(tensor)]]
            else:
                laid_out[name] = Pending(tensor.dtype, tuple(tensor.shape), functools.partial(converted, inputs, name))
    return laid_out
