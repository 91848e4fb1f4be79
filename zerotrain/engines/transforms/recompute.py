"""Recomputes a module's activations in the backward pass, to the same values and with no second side effect."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.checkpoint import checkpoint

from zerotrain.config.patterns import ancestors, outermost, select
from zerotrain.data.batches import map_tensors
from zerotrain.errors import InputError
from zerotrain.runtime import seeds


def callable_modules(model: nn.Module, patterns: Sequence[str], key: str) -> list[str]:
    """The outermost modules that `patterns` name. A container that cannot be called stands for its children."""
    modules = {name: module for name, module in model.named_modules() if name}
    chosen = set(select(modules, patterns, key))
    inside = [name for name in modules if not chosen.isdisjoint([name, *ancestors(name)])]
    return outermost([name for name in inside if type(modules[name]).forward is not nn.Module.forward])


def recompute(model: nn.Module, names: Sequence[str]) -> None:
    for name in names:
        module = model.get_submodule(name)
        norms = [m for m in module.modules() if isinstance(m, _NormBase) and m.running_mean is not None]
        module.forward = functools.partial(_recomputed, name, norms, module.forward)


def _recomputed(name: str, norms: list[_NormBase], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    versions: list[tuple[torch.Tensor, int]] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        versions.append((tensor, tensor._version))
        return tensor

    # The module may edit a dict that it is given, and the replay must start from the dict as it was.
    as_given = map_tensors((args, kwargs), note)
    rewind_generators = seeds.remember()
    first_call = [(args, kwargs)]

    def run() -> Any:
        if first_call:
            first_args, first_kwargs = first_call.pop()
            return forward(*first_args, **first_kwargs)
        if any(tensor._version != version for tensor, version in versions):
            raise InputError(f"engine.recompute: an input of {name} is changed in place, so it cannot be replayed.")
        again_args, again_kwargs = map_tensors(as_given, lambda tensor: tensor)
        with _statistics_set_aside(norms), seeds.state_kept():
            rewind_generators()
            return forward(*again_args, **again_kwargs)

    # torch would rewind its own generators only.
    return checkpoint(run, use_reentrant=False, preserve_rng_state=False)


@contextlib.contextmanager
def _statistics_set_aside(norms: list[_NormBase]) -> Iterator[None]:
    """A replay would update the running statistics a second time, so it gets copies."""
    originals = [dict(norm._buffers) for norm in norms]
    for norm in norms:
        norm._buffers.update({key: buffer.clone() for key, buffer in norm._buffers.items() if buffer is not None})
    try:
        yield
    finally:
        for norm, buffers in zip(norms, originals, strict=True):
            norm._buffers.update(buffers)
