"""What a weight that never trains takes as the engine stores it, and while an operation uses it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from zerotrain.config.schema import EngineConfig
from zerotrain.engine.transforms.frozen import keepable
from zerotrain.engine.transforms.precision import DTYPES
from zerotrain.tensors.widened import HALF_TYPES

_BITS = {"Linear4bit": 4, "Linear8bitLt": 8}
# The weights in 4 bits that share a scale.
_BLOCK = 64
# Bytes for each weight while bitsandbytes decodes 4 bits on a CPU, where it looks the codes up by wide indices.
_DECODING_ON_CPU = 16


@dataclass(frozen=True)
class Codes:
    """How a quantised layer holds its weight."""

    bits: int
    # Whether the scales are coded too, in one byte each.
    is_double: bool = False

    def stored_bytes(self, count: int, rows: int) -> int:
        if self.bits == 8:
            return count + 4 * rows
        return -(-count // 2) + -(-count // _BLOCK) * (1 if self.is_double else 4)

    def decoding_bytes(self, count: int, computed: torch.dtype, on_gpu: bool) -> int:
        if self.bits == 4 and not on_gpu:
            return _DECODING_ON_CPU * count
        # In fp32, and under autocast once more in half precision.
        return 4 * count if computed == torch.float32 else 6 * count


class Frozen(NamedTuple):
    """Bytes. `in_use` is what an operation holds beside the stored weight, or None if that is a plain tensor."""

    stored: int
    in_use: int | None = None


def plan_as_coded(layer: nn.Module, codes: Codes) -> None:
    """Let a plain linear layer stand for a quantised one, which is frozen and answers in the type of its input."""
    layer.requires_grad_(False)
    vars(layer)["planned_codes"] = codes
    layer.register_forward_hook(lambda _layer, inputs, output: output.to(inputs[0].dtype))


def replace_quantised_layers(model: nn.Module) -> None:
    """Those of bitsandbytes in a model of the user's own. Their arithmetic needs real codes."""
    layer: Any
    for layer in model.modules():
        if type(layer).__module__.startswith("bitsandbytes") and type(layer).__name__ in _BITS:
            codes = Codes(_BITS[type(layer).__name__], getattr(layer.weight, "compress_statistics", False))
            layer.__class__ = nn.Linear
            layer.weight = nn.Parameter(torch.empty(layer.out_features, layer.in_features, device="meta"))
            plan_as_coded(layer, codes)


def frozen_weights(
    model: nn.Module,
    types: Mapping[str, torch.dtype],
    engine: EngineConfig,
    compiled: Collection[str] = (),
    on_gpu: bool = False,
) -> dict[str, Frozen]:
    """By name. `types` are those that the parameters had as the model was built."""
    owners: dict[nn.Parameter, list[nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter, []).append(module)
    weights = {name: weight for name, weight in model.named_parameters() if not weight.requires_grad}
    narrow = keepable(model, {name: types[name] for name in weights if types[name] in HALF_TYPES}, engine, compiled)
    computed = DTYPES[engine.precision]

    def frozen(name: str, weight: nn.Parameter) -> Frozen:
        count = weight.numel()
        layer = owners[weight][0]
        codes = vars(layer).get("planned_codes")
        if codes and weight.ndim == 2:
            # transformers' Conv1D has its weight transposed.
            rows = weight.shape[0 if isinstance(layer, nn.Linear) else 1]
            return Frozen(codes.stored_bytes(count, rows), codes.decoding_bytes(count, computed, on_gpu))
        if name not in narrow:
            return Frozen(count * (4 if types[name] in HALF_TYPES else types[name].itemsize))
        # An embedding widens only the rows that are looked up.
        if all(isinstance(owner, nn.Embedding) for owner in owners[weight]):
            return Frozen(2 * count, 0)
        # Autocast decides the type of a product. Other operations, as on a stack of experts, are given fp32.
        is_in_product = weight.ndim == 2 or isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d)
        used_as = computed if is_in_product or engine.half_weights else torch.float32
        return Frozen(2 * count, 0 if used_as == narrow[name] else used_as.itemsize * count)

    return {name: frozen(name, weight) for name, weight in weights.items()}
