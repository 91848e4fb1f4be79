"""Recomputes a module's activations in the backward pass, to the same values and with no second side effect."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from zerotrain.engine.gating.write_tracking import write_count
from zerotrain.engine.model.modules import ModuleState
from zerotrain.engine.transforms.kept_inputs import KeptInputs, Offloader
from zerotrain.errors import InputError
from zerotrain.runtime import seeds
from zerotrain.torch_internals import never_compiled, parameter_table


class Replayed(NamedTuple):
    """A module that runs again in the backward pass, because of this config key."""

    key: str
    name: str
    modules: list[nn.Module]

    @classmethod
    def of(cls, key: str, model: nn.Module, name: str) -> "Replayed":
        return cls(key, name, list(model.get_submodule(name).modules()))

    def states(self) -> list[ModuleState]:
        return [ModuleState.of(module).copied() for module in self.modules]


def recompute(model: nn.Module, names: Sequence[str], offload: Offloader | None = None) -> None:
    """With `offload`, the inputs of these modules wait wherever that puts them."""
    for name in names:
        module = model.get_submodule(name)
        replayed = Replayed.of("engine.recompute", model, name)
        module.forward = functools.partial(_recomputed, replayed, offload, module.forward)


@never_compiled
def _recomputed(
    replayed: Replayed, offload: Offloader | None, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    inputs = KeptInputs(args, kwargs)

    def again() -> Any:
        if inputs.have_changed():
            raise InputError(
                f"engine.recompute: an input of {replayed.name} is changed in place, so it cannot be replayed."
            )
        again_args, again_kwargs = inputs.as_given()
        return forward(*again_args, **again_kwargs)

    output = checkpointed(replayed, functools.partial(forward, *args, **kwargs), again)
    if offload:
        inputs.offload(offload)
    return output


def checkpointed(replayed: Replayed, first: Callable[..., Any], again: Callable[..., Any], *saved: torch.Tensor) -> Any:
    """Return `first(*saved)`. Autograd keeps `saved` alone, and the backward pass calls `again` with them."""
    rewind_generators = seeds.remember()
    states = replayed.states()
    counts = _write_counts(replayed.modules)
    # It is let go after its call, with all that it holds.
    first_call = [first]

    def run(*tensors: torch.Tensor) -> Any:
        if first_call:
            return first_call.pop()(*tensors)
        with as_it_was(states), seeds.state_kept():
            rewind_generators()
            return again(*tensors)

    # torch would rewind its own generators only.
    output = checkpoint(run, *saved, use_reentrant=False, preserve_rng_state=False)
    if any(write_count(weight) != before for weight, before in counts):
        raise InputError(
            f"{replayed.key}: {replayed.name} writes into its own weights, which a replay would do again. "
            "Write them outside that module, or do not recompute it."
        )
    return output


def _write_counts(modules: list[nn.Module]) -> list[tuple[torch.Tensor, int]]:
    return [(w, write_count(w)) for module in modules for _, w in parameter_table(module).items() if w is not None]


@contextlib.contextmanager
def as_it_was(states: list[ModuleState]) -> Iterator[None]:
    """A replay must find the modules as the first call did, and leave no trace on them."""
    pairs = [(then.copied(), ModuleState.of(then.module)) for then in states]
    for then, now in pairs:
        then.restore(now)
    try:
        yield
    finally:
        for _, now in pairs:
            now.restore(ModuleState.of(now.module))
