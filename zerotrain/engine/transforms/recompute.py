"""Recomputes a module's activations in the backward pass, to the same values and with no second side effect."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from zerotrain.engine.gating.write_tracking import write_count
from zerotrain.engine.model.modules import ModuleState
from zerotrain.errors import InputError
from zerotrain.runtime import seeds
from zerotrain.tensors.batches import map_tensors
from zerotrain.torch_internals import never_compiled, parameter_table, version_of


def recompute(model: nn.Module, names: Sequence[str]) -> None:
    for name in names:
        module = model.get_submodule(name)
        module.forward = functools.partial(_recomputed, name, list(module.modules()), module.forward)


@never_compiled
def _recomputed(name: str, modules: list[nn.Module], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    versions: list[tuple[torch.Tensor, int]] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        versions.append((tensor, version_of(tensor)))
        return tensor

    # The module may edit a dict that it is given, and the replay must start from the dict as it was.
    as_given = map_tensors((args, kwargs), note)
    rewind_generators = seeds.remember()
    first_call = [(args, kwargs)]
    states = [ModuleState.of(module).copied() for module in modules]
    counts = _write_counts(modules)

    def run() -> Any:
        if first_call:
            first_args, first_kwargs = first_call.pop()
            return forward(*first_args, **first_kwargs)
        if any(version_of(tensor) != version for tensor, version in versions):
            raise InputError(f"engine.recompute: an input of {name} is changed in place, so it cannot be replayed.")
        again_args, again_kwargs = map_tensors(as_given, lambda tensor: tensor)
        with _as_it_was(states), seeds.state_kept():
            rewind_generators()
            return forward(*again_args, **again_kwargs)

    # torch would rewind its own generators only.
    output = checkpoint(run, use_reentrant=False, preserve_rng_state=False)
    if any(write_count(weight) != before for weight, before in counts):
        raise InputError(
            f"engine.recompute: {name} writes into its own weights, which a replay would do again. "
            "Write them outside that module, or do not recompute it."
        )
    return output


def _write_counts(modules: list[nn.Module]) -> list[tuple[torch.Tensor, int]]:
    return [(w, write_count(w)) for module in modules for _, w in parameter_table(module).items() if w is not None]


@contextlib.contextmanager
def _as_it_was(states: list[ModuleState]) -> Iterator[None]:
    """A replay must find the modules as the first call did, and leave no trace on them."""
    pairs = [(then.copied(), ModuleState.of(then.module)) for then in states]
    for then, now in pairs:
        then.restore(now)
    try:
        yield
    finally:
        for _, now in pairs:
            now.restore(ModuleState.of(now.module))
