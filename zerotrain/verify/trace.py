"""What one engine did in a few steps, kept on disk for the plain loop to follow."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]


@dataclass
class StepTrace:
    """`gradients` are before hooks, masks and clipping. `state` is the state_dict after the run's hooks.

    `totals` are the counts of the loss's means over the whole step, which the plain loop must arrive at too.
    """

    loss: float
    grad_norm: float
    rates: float | list[float]
    momentum: float | None
    gradients: Tensors
    state: dict[str, Any]
    totals: dict[Any, float]


@dataclass
class Start:
    """The state_dict before the first step, and how the engine's run was laid out."""

    state: dict[str, Any]
    masks: Tensors
    threads: int
    position: int
    total_steps: int
    remarks: list[str]


def save(folder: Path, name: str, part: Start | StepTrace) -> None:
    torch.save(vars(part), folder / f"{name}.pt")


def count_steps(folder: Path) -> int:
    return len(list(folder.glob("[0-9]*.pt")))


def load_start(folder: Path) -> Start:
    return Start(**torch.load(folder / "start.pt", weights_only=True))


def load_step(folder: Path, step: int) -> StepTrace:
    return StepTrace(**torch.load(folder / f"{step}.pt", weights_only=True))
