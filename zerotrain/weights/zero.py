"""Reads a folder of DeepSpeed's `save_checkpoint`. The fp32 weights lie in the ranks' optimizer files.

In the universal format, they lie in a folder for each parameter instead.
"""

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import inside, size_of
from zerotrain.weights.pickles import load_torch_file
from zerotrain.weights.stored import Stored, Tensors, views_of
from zerotrain.weights.torch_file import tensors_in

MODEL_FILES = "*_model_states.pt"
UNIVERSAL = "zero"
# For each rank, its flat tensors.
Partitions = Sequence[Sequence[torch.Tensor]]


@contextlib.contextmanager
def explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(
            f"{folder} is not laid out as DeepSpeed 0.20 does it ({type(error).__name__}: {error}). "
            "Convert it with the zero_to_fp32.py that lies beside it."
        ) from None


class ZeroFolder:
    """`models` and `optimizers` are what the ranks' files hold. Below stage 3, only the first rank saves a model."""

    def __init__(self, folder: Path) -> None:
        _check_data_parallel(folder)
        self.folder = folder
        self.models = _by_rank(folder, MODEL_FILES)
        if not self.models:
            raise InputError(f"{folder} has no {MODEL_FILES} file that is not hidden.")
        size = sum(map(size_of, folder.glob(MODEL_FILES)))
        self._module = tensors_in(self.models[0], folder, size=size).stored
        self.is_stage_3 = any(folder.glob(f"zero_pp_rank_{MODEL_FILES}"))
        self.is_universal = (folder / UNIVERSAL).is_dir()
        with explained(folder):
            self.optimizers = [content["optimizer_state_dict"] for content in _by_rank(folder, "*_optim_states.pt")]
            self._check_whole()

    def weights(self) -> Tensors:
        stored = dict(self._module)
        model = self.models[0]
        with explained(self.folder):
            if self.is_universal:
                stored |= self.universal("fp32")
            elif self.optimizers:
                key = "fp32_flat_groups" if self.is_stage_3 else "single_partition_of_fp32_groups"
                stored |= self.by_name([optimizer[key] for optimizer in self.optimizers])
            if self.is_stage_3:
                for name, shape in (model.get("frozen_param_shapes") or {}).items():
                    stored[name] = Stored.of_parts(shape, [own["frozen_param_fragments"][name] for own in self.models])
            for name, first in dict(model.get("shared_params") or {}).items():
                if first in stored:
                    stored[name] = stored[first]
        return Tensors(stored)

    def trained_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(shape) for shapes in self.models[0]["param_shapes"] for name, shape in shapes.items()}

    def by_name(self, partitions: Partitions) -> dict[str, Stored]:
        """Each parameter's part of tensors that lie as the master weights do."""
        if self.is_stage_3:
            return dict(_of_stage_3(self.trained_shapes(), partitions))
        gaps = self.optimizers[0].get("param_alignment_paddings")
        return dict(_of_stage_2(self.models[0]["param_shapes"], gaps, partitions))

    def universal_files(self, kind: str) -> dict[str, Path]:
        root = self.folder / UNIVERSAL
        paths = {name: inside(root, f"{name}/{kind}.pt", self.folder) for name in self.trained_shapes()}
        found = {name: path for name, path in paths.items() if path.is_file()}
        if len(found) < len(paths) and (found or kind == "fp32"):
            raise InputError(f"{paths[min(paths.keys() - found.keys())]} is missing. Convert the checkpoint again.")
        return found

    def universal(self, kind: str) -> dict[str, Stored]:
        shapes = self.trained_shapes()
        files = self.universal_files(kind).items()
        return {name: Stored(shapes[name], functools.partial(_of_file, path, shapes[name])) for name, path in files}

    def _check_whole(self) -> None:
        count = self.models[0]["dp_world_size"]
        models_due = count if self.is_stage_3 else 1
        optimizers_due = 0 if self.is_universal else count
        is_whole = len(self.optimizers) == optimizers_due and len(self.models) == models_due
        if (self.optimizers or self.is_stage_3) and not is_whole:
            raise InputError(
                f"{self.folder} was saved by {count} ranks, and has only {len(self.optimizers)} *_optim_states.pt and "
                f"{len(self.models)} {MODEL_FILES} files. Gather those of all hosts in it."
            )


def _check_data_parallel(folder: Path) -> None:
    for path in folder.glob("*.pt"):
        if re.search(r"mp_rank_(?!00)|^layer_|expert", path.name):
            raise InputError(
                f"{folder} holds {path.name}, so its model was split by tensor, pipeline or expert parallelism. "
                "Merge it into one state_dict with the tools of the program that trained it."
            )


def _by_rank(folder: Path, pattern: str) -> list[Any]:
    paths = sorted(folder.glob(f"[!.]{pattern}"), key=_numbers_in_name)
    return [load_torch_file(path) for path in paths]


def _numbers_in_name(path: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", path.name)]


def _of_stage_2(groups: Any, gaps_by_group: Any, by_rank: Partitions) -> Iterator[tuple[str, Stored]]:
    """Each group's parameters lie end to end, and each rank has a partition of that.

    `parameter_alignment` leaves gaps.
    """
    for group, shapes in enumerate(groups):
        partitions = [of_rank[group] for of_rank in by_rank]
        gaps = gaps_by_group[group] if gaps_by_group else [0] * len(shapes)
        start = 0
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            yield name, Stored.of_parts(shape, partitions, start)
            start += math.prod(shape) + gap
        # DeepSpeed may pad the end, so that each rank's partition has an even length.
        _check_used_up(partitions, start, slack=2 * len(by_rank) - 1)


def _of_stage_3(shapes: Mapping[str, Sequence[int]], by_rank: Partitions) -> Iterator[tuple[str, Stored]]:
    """Each rank has an equal partition of every parameter, and lays its partitions end to end."""
    start = 0
    for name, shape in shapes.items():
        length = -(-math.prod(shape) // len(by_rank))
        partitions = [view for of_rank in by_rank for view in views_of(of_rank, start, start + length)]
        yield name, Stored.of_parts(shape, partitions)
        start += length
    _check_used_up(by_rank[0], start, slack=0)


def _check_used_up(partitions: Sequence[torch.Tensor], used: int, slack: int) -> None:
    """More values than the parameters have would mean gaps that are not known, and so shifted weights."""
    held = sum(map(len, partitions))
    if held > used + slack:
        raise ValueError(f"the optimizer's files hold {held} values where {used} are due")


def _of_file(path: Path, shape: tuple[int, ...]) -> torch.Tensor:
    """That of stage 3 is flat."""
    content = load_torch_file(path)
    tensor = content.get("param") if isinstance(content, Mapping) else content
    if not isinstance(tensor, torch.Tensor) or tensor.numel() != math.prod(shape):
        raise InputError(f"{path} holds no tensor of the shape {list(shape)}. Convert the checkpoint again.")
    return tensor.detach().reshape(shape)
