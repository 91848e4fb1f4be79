"""Tries an optimizer on small tensors, to learn what it keeps and whether it can be sharded."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from zerotrain.engines.optim.groups import Group
from zerotrain.engines.optim.rule import kept_whole
from zerotrain.errors import InputError
from zerotrain.runtime import devices, seeds

_STEPS = 5
# No two are equal or have a common factor, so the shape of a state tells which axes it follows.
_LENGTHS = (13, 11, 7, 5, 3, 2)


@dataclass(frozen=True)
class Trial:
    shape: tuple[int, ...]
    # One parameter's state after some steps, and the keys that it has from the first.
    state: dict[str, Any]
    keys: list[str]
    # Whether a step without a gradient still changes what follows, as a step count kept in the group does.
    counts_idle_steps: bool = False


def small_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (*_LENGTHS, *[1] * len(shape))[: len(shape)]


def settings_of(group: Group) -> dict[str, Any]:
    """The group's settings, as its class fills them in."""
    with _named(group, "a matrix"), seeds.state_kept():
        settings = group.build([nn.Parameter(torch.ones(_LENGTHS[:2], device=devices.current()))]).param_groups[0]
    return {key: value for key, value in settings.items() if key != "params"}


def try_out(group: Group, name: str, shape: Sequence[int], device: torch.device) -> Trial:
    """All ranks get the same answer, or the same refusal. `name` is a parameter of the group with this `shape`."""
    shape = small_shape((0,) if group.elementwise else shape)
    closure = inspect.signature(group.cls.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise _refusal(group, "needs a closure, and a sharded step computes the loss only once")
    with _named(group, name), seeds.state_kept():
        _, first_state = _run(group, shape, device, [0], steps=1)
        if group.elementwise:
            return Trial(shape, first_state, list(first_state))
        alone, state = _run(group, shape, device, [0])
        # What cannot be saved is refused now, and not at the first checkpoint.
        kept_whole(state)
        first, other, late = (
            _run(group, shape, device, kinds, idle)[0] for kinds, idle in [([0, 1], 0), ([0, 2], 0), ([0], 1)]
        )
        second = _run(group, shape, device, [1, 0])[0]
        random = not torch.equal(alone, _run(group, shape, device, [0], seed=1)[0])
    if not alone.any():
        raise _refusal(group, f"does not move a weight of the shape of {name}. It may be a wrapper around another one")
    # Stacked tensors may round otherwise, and random numbers are drawn in another order.
    if not torch.equal(first, other) or (not random and (second - alone).norm() > 0.05 * alone.norm()):
        raise _refusal(
            group,
            "needs all parameters at once: one weight's update depends on the others, and no rank has them all. "
            "If that is its own clipping, turn it off and use train.clip_norm",
        )
    return Trial(shape, state, list(first_state), counts_idle_steps=not torch.equal(alone, late))


def _run(
    group: Group,
    shape: tuple[int, ...],
    device: torch.device,
    kinds: list[int],
    idle: int = 0,
    seed: int = 0,
    steps: int = _STEPS,
) -> tuple[torch.Tensor, dict[str, Any]]:
    """Step one weight of each kind. Return how far that of kind 0 moved, and its state."""
    sources = [torch.Generator().manual_seed(kind) for kind in kinds]
    starts = [torch.randn(shape, generator=source, device="cpu").to(device) / 100 for source in sources]
    weights = [nn.Parameter(start.clone()) for start in starts]
    optimizer, place = group.build(list(weights)), kinds.index(0)
    if optimizer.param_groups[0].get("lr") == 0:
        optimizer.param_groups[0]["lr"] = 0.01
    for step in range(-idle, steps):
        for weight, kind, source in zip(weights, kinds, sources, strict=True) if step >= 0 else ():
            noise = torch.randn(shape, generator=source, device="cpu").to(device)
            weight.grad = (weight.detach() * 100 + noise) * (1 + step) ** kind
        seeds.seed_all(seed)
        optimizer.step()
    return weights[place].detach() - starts[place], dict(optimizer.state.get(weights[place], {}))


def _refusal(group: Group, reason: str) -> InputError:
    return InputError(f"{group.key}: {group.cls.__name__} {reason}. Choose another optimizer.")


@contextlib.contextmanager
def _named(group: Group, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            f"{group.key}: {group.cls.__name__} fails on a small dense tensor with as many axes as {name}. "
            f"{type(error).__name__}: {error}\n"
            "Check its arguments, or give such parameters another optimizer in optimizer.groups."
        ) from None
