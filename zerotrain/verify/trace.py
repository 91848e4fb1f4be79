"""What one engine did in a few steps, kept on disk for the plain loop to follow."""

from dataclasses import dataclass
from pathlib import Path

import torch

from zerotrain.verify.switches import Switches

Tensors = dict[str, torch.Tensor]


@dataclass
class StepTrace:
    """`gradients` are before masking and clipping. `weights` are the state after the step."""

    # What the hooks did before the step. Without hooks, both are empty.
    switched: Switches
    weights_after_hooks: Tensors
    loss: float
    grad_norm: float
    rates: float | list[float]
    momentum: float | None
    gradients: Tensors
    weights: Tensors


@dataclass
class Start:
    """The state before the first step, and how the engine's run was laid out."""

    weights: Tensors
    masks: Tensors
    threads: int


def save(folder: Path, name: str, part: Start | StepTrace) -> None:
    torch.save(vars(part), folder / f"{name}.pt")


def load_start(folder: Path) -> Start:
    return Start(**torch.load(folder / "start.pt", weights_only=True))


def load_step(folder: Path, step: int) -> StepTrace:
    return StepTrace(**torch.load(folder / f"{step}.pt", weights_only=True))
