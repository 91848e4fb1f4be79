"""Multiplies float8 weights by the scales that are saved beside them."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch

from zerotrain.errors import InputError
from zerotrain.weights.stored import Stored, Tensors

# The usual side of a block that shares one scale.
_BLOCK = 128
# These say how a layer's inputs were rounded, which a model in full precision does not do.
_OF_INPUTS = ("input_scale", "scale_input", "activation_scale")


def is_float8(dtype: torch.dtype) -> bool:
    return str(dtype).startswith("torch.float8_")


def looks_scaled(values: torch.Tensor) -> bool:
    """A scale stretches the largest weight to the end of the type's range, which no trained weight is near."""
    if not is_float8(values.dtype) or not values.numel():
        return False
    return bool(values.float().abs().max() >= torch.finfo(values.dtype).max)


def scale_names(name: str) -> list[str]:
    """What the scale of a tensor may be called. Each is a factor, even the one that is called an inverse."""
    names = [f"{name}_scale", f"{name}_scale_inv"]
    if name.rpartition(".")[2] == "weight":
        names += [name.removesuffix("weight") + ending for ending in ("scale_weight", "scale")]
    return names


def with_scales(
    tensors: Tensors, keys: Mapping[str, str], own: Collection[str], origin: object
) -> tuple[Tensors, dict[str, str]]:
    """The tensors with their scales applied, and `keys` less those scales.

    `keys` maps the model's names to the file's. A scale that is among the model's `own` names is the model's to apply.
    """
    taken = {key for name, key in keys.items() if name in own}
    scales_by_module = defaultdict(list)
    for key in tensors:
        module, _, last = key.rpartition(".")
        if "scale" in last:
            scales_by_module[module].append(key)
    stored = dict(tensors.stored)
    used = set[str]()
    for key in sorted(taken):
        beside = scales_by_module[key.rpartition(".")[0]]
        if not beside or key in beside or not is_float8(tensors[key].dtype):
            continue
        spare = [name for name in beside if name not in taken]
        scale = next((name for name in scale_names(key) if name in spare), None)
        if scale:
            stored[key] = _scaled(stored[key], stored[scale], f"{origin} holds {key} in float8")
            used.add(scale)
            used.update(name for name in spare if name.endswith(_OF_INPUTS))
        elif spare == beside:
            raise InputError(
                f"{origin} holds {key} in float8, and it is not clear which of {', '.join(spare)} is its scale. "
                f"Save that one as {key}_scale, or use the unquantised weights."
            )
        else:
            # Widened, the codes no longer look as if they lacked their scale.
            stored[key] = Stored(stored[key].shape, functools.partial(_widened, stored[key]))
    left = {name: key for name, key in keys.items() if key not in used}
    return replace(tensors, stored=stored), left


def _widened(codes: Stored) -> torch.Tensor:
    return codes.read().float()


def _scaled(codes: Stored, scales: Stored, what: str) -> Stored:
    blocks = _blocks(codes.shape, scales.shape)
    if blocks is None:
        raise InputError(
            f"{what}, and it is not clear how its scales of shape {list(scales.shape)} cover its shape "
            f"{list(codes.shape)}. Use the unquantised weights."
        )
    return Stored(codes.shape, functools.partial(_product, codes, scales, blocks))


def _blocks(shape: tuple[int, ...], scales: tuple[int, ...]) -> list[int] | None:
    """Along each axis, how many weights share a scale."""
    if math.prod(scales) == 1:
        return list(shape)
    if len(scales) < len(shape):
        if scales != shape[: len(scales)]:
            return None
        # One for each row, or for each expert.
        return [1] * len(scales) + list(shape[len(scales) :])
    if len(scales) > len(shape) or 0 in scales:
        return None
    blocks = list[int]()
    for length, count in zip(shape, scales, strict=True):
        sides = _sides(length, count)
        if len(sides) != 1:
            return None
        blocks += sides
    return blocks


def _sides(length: int, count: int) -> set[int]:
    """The sides with which `count` blocks cover `length`. Only a power of two leaves a shorter block at the end."""
    if count == 1:
        return {length}
    powers = [2**power for power in range(length.bit_length())]
    sides = {side for side in powers if math.ceil(length / side) == count}
    if length % count == 0:
        sides.add(length // count)
    return {_BLOCK} if _BLOCK in sides else sides


def _product(codes: Stored, scales: Stored, blocks: list[int]) -> torch.Tensor:
    factors = scales.read()
    # A byte is the exponent of a power of two, as in the microscaling formats.
    factors = torch.exp2(factors.float() - 127) if factors.dtype == torch.uint8 else factors.float()
    factors = factors.reshape([math.ceil(length / side) for length, side in zip(codes.shape, blocks, strict=True)])
    for axis, (length, side) in enumerate(zip(codes.shape, blocks, strict=True)):
        if 1 < side < length:
            factors = factors.repeat_interleave(side, axis).narrow(axis, 0, length)
    return _widened(codes).mul_(factors)
