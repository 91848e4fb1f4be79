"""Reads a folder of DeepSpeed's `save_checkpoint`. The fp32 weights lie in the ranks' optimizer files."""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import size_of
from zerotrain.weights.pickles import load_torch_file
from zerotrain.weights.stored import Stored, Tensors
from zerotrain.weights.torch_file import tensors_in

MODEL_FILES = "*_model_states.pt"
Shapes = Mapping[str, Sequence[int]]


def read_zero(folder: Path) -> Tensors:
    for path in folder.glob("*.pt"):
        if re.search(r"mp_rank_(?!00)|^layer_|expert", path.name):
            raise InputError(
                f"{folder} holds {path.name}, so its model was split by tensor, pipeline or expert parallelism. "
                "Merge it into one state_dict with the tools of the program that trained it."
            )
    models = _by_rank(folder, MODEL_FILES)
    if not models:
        raise InputError(f"{folder} has no {MODEL_FILES} file that is not hidden.")
    stored = tensors_in(models[0], folder, size=sum(map(size_of, folder.glob(MODEL_FILES)))).stored
    try:
        optimizers = [content["optimizer_state_dict"] for content in _by_rank(folder, "*_optim_states.pt")]
        count = models[0]["dp_world_size"]
        is_stage_3 = any(folder.glob(f"zero_pp_rank_{MODEL_FILES}"))
        models_due = count if is_stage_3 else 1
        if (optimizers or is_stage_3) and (len(optimizers) != count or len(models) != models_due):
            raise InputError(
                f"{folder} was saved by {count} ranks, and has only {len(optimizers)} *_optim_states.pt and "
                f"{len(models)} {MODEL_FILES} files. Gather those of all hosts in it."
            )
        if optimizers and is_stage_3:
            stored.update(_of_stage_3(models, optimizers))
        elif optimizers:
            stored.update(_of_stage_2(models[0], optimizers))
        for name, first in dict(models[0].get("shared_params") or {}).items():
            if first in stored:
                stored[name] = stored[first]
    except (AttributeError, KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(
            f"{folder} is not laid out as DeepSpeed 0.20 does it ({type(error).__name__}: {error}). "
            "Convert it with the zero_to_fp32.py that lies beside it."
        ) from None
    return Tensors(stored)


def _by_rank(folder: Path, pattern: str) -> list[Any]:
    paths = sorted(folder.glob(f"[!.]{pattern}"), key=_numbers_in_name)
    return [load_torch_file(path) for path in paths]


def _numbers_in_name(path: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", path.name)]


def _of_stage_2(model: Any, optimizers: list[Any]) -> Iterator[tuple[str, Stored]]:
    """Each group's parameters lie end to end, and each rank has a partition of that.

    `parameter_alignment` leaves gaps.
    """
    gaps_by_group = optimizers[0].get("param_alignment_paddings")
    for group, shapes in enumerate(model["param_shapes"]):
        partitions = [optimizer["single_partition_of_fp32_groups"][group] for optimizer in optimizers]
        gaps = gaps_by_group[group] if gaps_by_group else [0] * len(shapes)
        start = 0
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            yield name, _stored(shape, _cut(partitions, start, math.prod(shape)))
            start += math.prod(shape) + gap
        # DeepSpeed may pad the end, so that each rank's partition has an even length.
        _check_used_up(partitions, start, slack=2 * len(optimizers) - 1)


def _of_stage_3(models: list[Any], optimizers: list[Any]) -> Iterator[tuple[str, Stored]]:
    """Each rank has an equal partition of every parameter, and lays its partitions end to end."""
    start = 0
    for shapes in models[0]["param_shapes"]:
        for name, shape in shapes.items():
            length = -(-math.prod(shape) // len(optimizers))
            partitions = []
            for optimizer in optimizers:
                partitions += _cut(optimizer["fp32_flat_groups"], start, length)
            yield name, _stored(shape, partitions)
            start += length
    _check_used_up(optimizers[0]["fp32_flat_groups"], start, slack=0)
    for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
        yield name, _stored(shape, [model["frozen_param_fragments"][name] for model in models])


def _check_used_up(partitions: Sequence[torch.Tensor], used: int, slack: int) -> None:
    """More values than the parameters have would mean gaps that are not known, and so shifted weights."""
    held = sum(map(len, partitions))
    if held > used + slack:
        raise ValueError(f"the optimizer's files hold {held} values where {used} are due")


def _cut(partitions: Sequence[torch.Tensor], start: int, length: int) -> list[torch.Tensor]:
    """Views of a range of what the partitions are when laid end to end."""
    views = []
    for partition in partitions:
        views.append(partition.detach()[max(start, 0) : max(start + length, 0)])
        start -= len(partition)
    return views


def _stored(shape: Sequence[int], partitions: list[torch.Tensor]) -> Stored:
    if min(shape, default=0) < 0 or sum(map(len, partitions)) < math.prod(shape):
        raise ValueError("the optimizer's files are too short")
    return Stored(tuple(shape), functools.partial(_joined, tuple(shape), partitions))


def _joined(shape: tuple[int, ...], partitions: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([partition.detach() for partition in partitions])[: math.prod(shape)].view(shape)
