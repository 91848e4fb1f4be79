"""What a weight that never trains takes as the engine stores it, and while an operation uses it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from zerotrain.config.schema import EngineConfig
from zerotrain.engine.transforms.precision import DTYPES

_HALF = (torch.bfloat16, torch.float16)
# The weights in 4 bits that share a scale.
_BLOCK = 64


@dataclass(frozen=True)
class Codes:
    """As the `planned_codes` of a linear layer, it says that the real run has that layer's weight in few bits."""

    bits: int
    # Whether the scales are coded too, in one byte each.
    is_double: bool = False

    def stored_bytes(self, weight: torch.Tensor, rows: int) -> int:
        if self.bits == 8:
            return weight.numel() + 4 * rows
        blocks = -(-weight.numel() // _BLOCK)
        return -(-weight.numel() // 2) + blocks * (1 if self.is_double else 4)


class Frozen(NamedTuple):
    """Bytes. `in_use` is what an operation holds beside the stored weight, or None if that is a plain tensor."""

    stored: int
    in_use: int | None = None


def frozen_weights(model: nn.Module, types: Mapping[str, torch.dtype], engine: EngineConfig) -> dict[str, Frozen]:
    """By name. `types` are those that the parameters had as the model was built."""
    owners: dict[nn.Parameter, list[nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter, []).append(module)
    return {
        name: _frozen(parameter, types[name], owners[parameter], engine)
        for name, parameter in model.named_parameters()
        if not parameter.requires_grad
    }


def _frozen(weight: nn.Parameter, dtype: torch.dtype, owners: list[nn.Module], engine: EngineConfig) -> Frozen:
    count = weight.numel()
    computed = DTYPES[engine.precision]
    # In fp32, and under autocast once more in half precision.
    widened = 4 * count if computed == torch.float32 else 6 * count
    codes = getattr(owners[0], "planned_codes", None)
    if codes and weight.ndim == 2:
        rows = len(weight) if isinstance(owners[0], nn.Linear) else weight.shape[1]
        return Frozen(codes.stored_bytes(weight, rows), widened)
    if dtype not in _HALF:
        return Frozen(dtype.itemsize * count)
    if dtype != computed and engine.half_weights:
        return Frozen(4 * count)
    # An embedding widens only the rows that are looked up.
    is_looked_up = all(isinstance(owner, nn.Embedding) for owner in owners)
    return Frozen(2 * count, 0 if dtype == computed or is_looked_up else widened)
