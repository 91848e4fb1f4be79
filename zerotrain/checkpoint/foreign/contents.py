"""What another trainer's checkpoint holds, in one form for all of them. No tensor is read until it is asked for."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from zerotrain.checkpoint.sources import FileSource
from zerotrain.weights.stored import Stored

# One parameter's state, such as Adam's moments and its count. Under the kind WEIGHT it may have fp32 master weights.
ParameterState = dict[str, Any]
Shape = tuple[int, ...]


@dataclass
class SavedGroup:
    """One of the optimizer's groups. It knows its parameters by their names, by their places, or not at all."""

    settings: dict[str, Any]
    by_name: dict[str, ParameterState] | None = None
    by_place: list[ParameterState] | None = None
    # The state of all its parameters, laid end to end.
    flat: ParameterState | None = None

    def states_of(self, shapes: Sequence[Shape]) -> list[ParameterState] | None:
        """If these are the shapes of its parameters, in their order. None if they cannot be."""
        if self.flat is not None:
            return _cut(self.flat, shapes)
        if self.by_place is None or len(self.by_place) != len(shapes):
            return None
        for state, shape in zip(self.by_place, shapes, strict=True):
            found = {value.shape for value in state.values() if isinstance(value, Stored)}
            # Adafactor keeps rows and columns.
            if found and shape not in found and not found <= {(*shape[:-1], 1), (*shape[:-2], 1, *shape[-1:])}:
                return None
        return self.by_place


@dataclass
class ForeignCheckpoint:
    path: Path
    # Who wrote it.
    trainer: str
    weights: FileSource
    groups: list[SavedGroup]
    # The steps that were taken, and those of them that were skipped.
    step: int
    skipped: int = 0
    loss_scale: dict[str, Any] | None = None
    # The scheduler's own state, and the config's `schedule` for it if the checkpoint tells what kind it is.
    scheduler: dict[str, Any] | None = None
    schedule: dict[str, Any] | None = None
    # The main rate before any schedule, the limit of the gradient's norm, and whether Adam's decay is AdamW's.
    lr: float | None = None
    clip_norm: float | None = None
    is_decoupled: bool | None = None
    # The config's `optimizer.idle`.
    idle: str = "skip"
    # The optimizer's groups are those that transformers' Trainer makes.
    has_trainers_groups: bool = False
    client_state: dict[str, Any] = field(default_factory=dict)
    # What it does not hold, or zerotrain cannot take from it.
    left_behind: list[str] = field(default_factory=lambda: ["the place in the data", "the random generators"])

    def extra(self) -> dict[str, Any]:
        """What `engine.load` returns for it."""
        own = {"global_steps": self.step, "skipped_steps": self.skipped, "lr_scheduler": self.scheduler}
        return self.client_state | own


def groups_of(state_dict: Mapping[str, Any]) -> list[SavedGroup]:
    """From a torch optimizer's `state_dict`. Its empty groups are left out."""
    groups = []
    for group in state_dict["param_groups"]:
        keys = list(group["params"])
        states = [state_of(state_dict["state"].get(key, {})) for key in keys]
        _share_the_count(group, states)
        names = group.get("param_names") or (keys if all(isinstance(key, str) for key in keys) else None)
        if names:
            groups.append(SavedGroup(settings_of(group), by_name=dict(zip(names, states, strict=True))))
        elif keys:
            groups.append(SavedGroup(settings_of(group), by_place=states))
    return groups


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _plain(value) for key, value in group.items() if key not in ("params", "param_names")}


def state_of(state: Mapping[str, Any]) -> ParameterState:
    """A count is a number, though torch keeps it in a tensor. So is any other single number beside larger tensors."""
    has_larger = any(isinstance(value, torch.Tensor) and value.ndim for value in state.values())
    found = {}
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            is_number = key == "step" or (has_larger and not value.ndim)
            found[key] = value.item() if is_number else Stored.of_parts(value.shape, [value.reshape(-1)])
        elif value is not None:
            found[key] = value
    return found


def steps_in(groups: Sequence[SavedGroup]) -> int:
    """The most that the optimizer has counted for any parameter."""
    states = (state for group in groups for state in group.by_place or (group.by_name or {}).values())
    return int(max((state.get("step", 0) for state in states), default=0))


def _share_the_count(group: Mapping[str, Any], states: list[ParameterState]) -> None:
    """DeepSpeed's FusedAdam corrects the bias of a whole group by one count, and advances only that one."""
    if "bias_correction" in group:
        count = max([group.get("step", 0), *(state.get("step", 0) for state in states)])
        for state in filter(None, states):
            state["step"] = state.get("step") or count


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def _cut(flat: ParameterState, shapes: Sequence[Shape]) -> list[ParameterState] | None:
    lengths = [math.prod(shape) for shape in shapes]
    tensors = {key: value for key, value in flat.items() if isinstance(value, Stored)}
    if any(stored.shape != (sum(lengths),) for stored in tensors.values()):
        return None
    starts = itertools.accumulate([0, *lengths])
    return [
        flat | {key: Stored.of_parts(shape, stored.parts, start) for key, stored in tensors.items()}
        for shape, start in zip(shapes, starts, strict=False)
    ]
