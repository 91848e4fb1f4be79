"""Reads what a model's forward returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from zerotrain.errors import InputError


@dataclass(frozen=True)
class Losses:
    """The sum of the loss entries, and every scalar entry by name."""

    total: torch.Tensor
    entries: dict[str, torch.Tensor]

    def detached(self) -> "Losses":
        return Losses(self.total.detach(), {name: value.detach() for name, value in self.entries.items()})


def parse_losses(output: Any, device: torch.device) -> Losses:
    if isinstance(output, torch.Tensor):
        return Losses(_mean(output, "loss", device), {})
    names = [name for name in output if "loss" in str(name)] if isinstance(output, Mapping) else []
    if not names:
        got = f"a dict of {', '.join(map(str, output))}" if isinstance(output, Mapping) else type(output).__name__
        raise InputError(f'The model\'s forward must return a tensor, or a dict with a "loss" key. It returned {got}.')
    entries = {
        str(name): _mean(value, name, device)
        for name, value in output.items()
        if name in names or isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    }
    return Losses(torch.stack([entries[str(name)] for name in names]).sum(), entries)


def _mean(value: Any, name: str, device: torch.device) -> torch.Tensor:
    if isinstance(value, list | tuple):
        return sum((_mean(item, name, device) for item in value), torch.zeros((), device=device))
    if not isinstance(value, torch.Tensor | Real):
        raise InputError(f"The model's {name} must be a tensor or a list of tensors, not {type(value).__name__}.")
    # A blocking copy would wait for the device.
    return torch.as_tensor(value).float().mean().to(device, non_blocking=True)
