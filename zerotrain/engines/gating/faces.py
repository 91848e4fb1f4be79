"""What the model has in place of a parameter whose weights are sharded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from zerotrain.runtime import devices


def twin_of(face: nn.Parameter, trains: bool) -> nn.Parameter:
    """A new parameter that takes the weights. The face is left with NaN of the right shape, in no memory."""
    twin = nn.Parameter(face.data, trains)
    for hook in (face._backward_hooks or {}).values() if trains else ():
        twin.register_hook(hook)
    face.data = torch.full((), torch.nan, device=devices.current()).expand(face.shape)
    return twin


class Parameters(dict[str, Any]):
    """A module's `_parameters`. It gives the gathered weights during a pass, and the faces between passes."""

    def __init__(self, original: dict[str, Any], names: dict[int, str], look_up: Callable[[str], Any]) -> None:
        super().__init__(original)
        self._names = {key: names[id(parameter)] for key, parameter in original.items() if id(parameter) in names}
        self._look_up = look_up

    def __getitem__(self, key: str) -> Any:
        weight = self._look_up(self._names[key]) if key in self._names else None
        return super().__getitem__(key) if weight is None else weight

    def items(self) -> Any:
        return ((key, self[key]) for key in self)

    def values(self) -> Any:
        return (self[key] for key in self)
