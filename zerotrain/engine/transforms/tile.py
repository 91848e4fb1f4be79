"""Runs a module on a stretch of the sequence at a time, and recomputes each stretch in the backward pass.

That is right only for a module that treats each position alone, so each is tried at its first call.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from zerotrain.engine.transforms.recompute import Replayed, as_it_was, checkpointed
from zerotrain.errors import InputError
from zerotrain.runtime import seeds
from zerotrain.runtime.faults.failure import is_out_of_memory
from zerotrain.tensors import chunks
from zerotrain.tensors.batches import map_tensors
from zerotrain.torch_internals import never_compiled

# The axis of the positions, in an input of shape (..., positions, width).
_SEQUENCE = -2
# A matrix product of another height may round otherwise, by a few steps of its type.
_ROUNDING_STEPS = 8
_LEAST_TOLERANCE = 1e-4


def tile(model: nn.Module, names: Sequence[str], checks: bool = True) -> None:
    """Without `checks`, the modules are taken on trust, as for tensors that have no values."""
    for name in names:
        module = model.get_submodule(name)
        module.forward = _Tiled(Replayed.of("engine.tile", model, name), module.forward, is_trusted=not checks).forward


class _Tiled:
    def __init__(self, replayed: Replayed, forward: Callable[..., Any], is_trusted: bool) -> None:
        self._replayed = replayed
        self._forward = forward
        self._is_trusted = is_trusted

    @never_compiled
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        sequence = self._only_tensor(args, kwargs)
        # Bound here, so that a replay keeps no input but its own stretch.
        others = map_tensors((args, kwargs), lambda _: sequence.new_empty(0).detach())
        call = functools.partial(self._call_with, others)
        samples = max(1, math.prod(sequence.shape[:_SEQUENCE]))
        length = max(1, chunks.rows_per_tile(sequence.device) // samples)
        if not self._is_trusted and sequence.shape[_SEQUENCE] > 1 and sequence.numel():
            self._check(call, sequence, min(length, sequence.shape[_SEQUENCE] // 2))
            self._is_trusted = True
        if sequence.shape[_SEQUENCE] <= length:
            return self._forward(*args, **kwargs)
        outputs = []
        for stretch in sequence.split(length, _SEQUENCE):
            with chunks.one_chunk(samples * length, samples * length):
                outputs.append(self._run(call, stretch))
        return torch.cat(outputs, _SEQUENCE)

    def _run(self, call: Callable[..., torch.Tensor], stretch: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled():
            return checkpointed(self._replayed, call, call, stretch)
        return call(stretch)

    def _call_with(self, others: Any, stretch: torch.Tensor) -> torch.Tensor:
        args, kwargs = map_tensors(others, lambda _: stretch)
        output = self._forward(*args, **kwargs)
        if not isinstance(output, torch.Tensor) or output.shape[:-1] != stretch.shape[:-1]:
            self._refuse("does not return one tensor with a row for each position")
        return output

    def _only_tensor(self, args: Any, kwargs: Any) -> torch.Tensor:
        tensors: list[torch.Tensor] = []
        map_tensors((args, kwargs), tensors.append)
        if len(tensors) != 1:
            self._refuse(f"is given {len(tensors)} tensors, and only a single one can be cut along its positions")
        if tensors[0].dim() < 2 or not tensors[0].is_floating_point():
            self._refuse("is not given floats of the shape (..., positions, width)")
        return tensors[0]

    def _check(self, call: Callable[..., torch.Tensor], sequence: torch.Tensor, length: int) -> None:
        """On two stretches of this `length`. It leaves no trace on the module or on the random numbers."""
        pair = sequence.detach().narrow(_SEQUENCE, 0, 2 * length)
        try:
            with torch.no_grad(), seeds.state_kept(), as_it_was(self._replayed.states()):
                mixes = _spreads_a_nan(call, pair.nan_to_num(0, 0, 0), length)
                # Dropout would draw other masks for the parts.
                self._replayed.modules[0].eval()
                counts = not mixes and _differs_in_parts(call, pair, length)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            self._refuse(f"fails on a part of the sequence ({error})")
        finally:
            # Half copies of the weights that were made with no gradient must not serve the real call.
            torch.clear_autocast_cache()
        if mixes:
            self._refuse("mixes positions: its result for one depends on the others")
        if counts:
            self._refuse("treats a position by its place in the sequence")

    def _refuse(self, reason: str) -> NoReturn:
        raise InputError(
            f"engine.tile: {self._replayed.name} {reason}. Name only modules that treat each position alone, "
            "such as a block's MLP."
        )


def _spreads_a_nan(call: Callable[..., torch.Tensor], pair: torch.Tensor, length: int) -> bool:
    """Forwards or backwards. A NaN also gets through weights that start at zero, which would hide any other change."""
    is_sound = ~call(pair).isnan()
    for spoilt, other in ((0, length), (length, 0)):
        tainted = pair.clone()
        tainted.narrow(_SEQUENCE, spoilt, length).fill_(torch.nan)
        if (call(tainted).isnan() & is_sound).narrow(_SEQUENCE, other, length).any():
            return True
    return False


def _differs_in_parts(call: Callable[..., torch.Tensor], pair: torch.Tensor, length: int) -> bool:
    whole = call(pair)
    in_parts = torch.cat([call(stretch) for stretch in pair.split(length, _SEQUENCE)], _SEQUENCE)
    coarsest = torch.finfo(whole.dtype).eps
    if torch.is_autocast_enabled(pair.device.type):
        coarsest = max(coarsest, torch.finfo(torch.get_autocast_dtype(pair.device.type)).eps)
    tolerance = max(_LEAST_TOLERANCE, _ROUNDING_STEPS * coarsest)
    return bool((whole - in_parts).float().norm() > tolerance * whole.float().norm())
