"""Tries an optimizer on small tensors, to learn what it keeps and whether it can be sharded."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from zerotrain.engine.optim.groups import Group
from zerotrain.engine.optim.rule import whole_state
from zerotrain.errors import InputError
from zerotrain.runtime import devices, seeds
from zerotrain.torch_internals import TorchDispatchMode, tree_leaves

# Some classes begin to move weights, or to rectify, only after ten steps.
_STEPS = 12
# No two are equal or have a common factor, so the shape of a state tells which axes it follows.
_LENGTHS = (13, 11, 7, 5, 3, 2)


@dataclass(frozen=True)
class OptimizerProbe:
    shape: tuple[int, ...]
    # One parameter's state after some steps, and the keys that it has from the first.
    state: dict[str, Any]
    keys: list[str]
    # Whether a step without a gradient still changes what follows, as a step count kept in the group does.
    counts_idle_steps: bool = False
    # Whether its state may be given other memory between steps. That would part it from views that the class keeps.
    can_move_state: bool = True


def small_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (*_LENGTHS, *[1] * len(shape))[: len(shape)]


def settings_of(group: Group) -> dict[str, Any]:
    """The group's settings, as its class fills them in."""
    with _named(group, "a matrix"), seeds.state_kept():
        settings = group.build([nn.Parameter(torch.ones(_LENGTHS[:2], device=devices.current()))]).param_groups[0]
    return {key: value for key, value in settings.items() if key != "params"}


def probe_optimizer(group: Group, name: str, shape: Sequence[int], device: torch.device) -> OptimizerProbe:
    """All ranks get the same answer, or the same refusal. `name` is a parameter of the group with this `shape`."""
    shape = small_shape((0,) if group.elementwise else shape)
    closure = inspect.signature(group.cls.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise _refusal(group, "needs a closure, and a sharded step computes the loss only once")
    run = functools.partial(_run, group, name, shape, device)
    if group.elementwise:
        state = run([0], steps=1).state
        return OptimizerProbe(shape, state, list(state))
    with _Collectives() as collectives:
        keys = list(run([0], steps=1).state)
    if collectives.found:
        raise _refusal(group, "exchanges tensors between the ranks itself, and only a form for one device can be used")
    # The weight of kind 0 is stepped alone, before one neighbour, before another, and after the first.
    alone = run([0])
    first = run([0, 1])
    other = run([0, 2])
    second = run([1, 0])
    if not alone.moved.any():
        raise _refusal(group, f"does not move a weight of the shape of {name}. It may be a wrapper around another one")
    # Stacked tensors may round otherwise, and random numbers are drawn in another order.
    random = not torch.equal(alone.moved, run([0], seed=1).moved)
    by_place = not random and (second.moved - alone.moved).norm() > 0.05 * alone.moved.norm()
    if by_place or not torch.equal(first.moved, other.moved) or first.shared != other.shared:
        raise _refusal(
            group,
            "needs all parameters at once: one weight's update depends on the others, and no rank has them all. "
            "If that is its own clipping, turn it off and use train.clip_norm",
        )
    _check_saving(group, alone.optimizer.state_dict())
    counts_idle_steps = not torch.equal(alone.moved, run([0], idle=1).moved)
    can_move_state = torch.equal(alone.moved, run([0], moves_state=True).moved)
    return OptimizerProbe(shape, alone.state, keys, counts_idle_steps, can_move_state)


def state_tensors(optimizer: torch.optim.Optimizer, weight: torch.Tensor) -> list[torch.Tensor]:
    """Those of this weight's state that are worth moving: the plain ones that have an axis."""
    tensors = [leaf for leaf in tree_leaves(dict(optimizer.state.get(weight, {}))) if type(leaf) is torch.Tensor]
    return [tensor for tensor in tensors if tensor.layout is torch.strided and tensor.dim()]


def _check_saving(group: Group, saved: dict[str, Any]) -> None:
    """What cannot be saved is refused now, and not at the first checkpoint."""
    if not {"state", "param_groups"} <= saved.keys():
        raise _refusal(group, 'gives a state_dict without "state" and "param_groups". It may wrap another optimizer')
    try:
        # A group's settings come from the config again, so they may be of any type.
        whole_state(saved | {"param_groups": []})
    except InputError as error:
        raise _refusal(group, f"keeps {str(error).partition(':')[0]} in a form that no checkpoint can hold") from None


class _Collectives(TorchDispatchMode):
    found = False

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= "c10d" in function.namespace
        return function(*args, **kwargs or {})


class _Outcome(NamedTuple):
    """How far the weight of kind 0 moved, its state, and the numbers that the optimizer keeps for all weights."""

    moved: torch.Tensor
    state: dict[str, Any]
    shared: str
    optimizer: Any


def _run(
    group: Group,
    name: str,
    shape: tuple[int, ...],
    device: torch.device,
    kinds: list[int],
    idle: int = 0,
    seed: int = 0,
    steps: int = _STEPS,
    moves_state: bool = False,
) -> _Outcome:
    """Step one weight of each kind."""
    sources = [torch.Generator().manual_seed(kind) for kind in kinds]
    starts = [torch.randn(shape, generator=source, device="cpu").to(device) / 100 for source in sources]
    weights = [nn.Parameter(start.clone()) for start in starts]
    place = kinds.index(0)
    with _named(group, name), seeds.state_kept():
        optimizer = group.build(list(weights))
        if optimizer.param_groups[0].get("lr") == 0:
            optimizer.param_groups[0]["lr"] = 0.01
        for step in range(-idle, steps):
            if step >= 0:
                for weight, kind, source in zip(weights, kinds, sources, strict=True):
                    noise = torch.randn(shape, generator=source, device="cpu").to(device)
                    weight.grad = (weight.detach() * 100 + noise) * (1 + step) ** kind
            seeds.seed_all(seed)
            optimizer.step()
            if moves_state:
                for tensor in state_tensors(optimizer, weights[place]):
                    tensor.data = tensor.data.clone()
    # A sum over all weights shows here long before it moves any of them.
    shared = [*optimizer.param_groups[0].values(), *(v for key, v in optimizer.state.items() if isinstance(key, str))]
    numbers = [float(v) for v in shared if isinstance(v, float) or (isinstance(v, torch.Tensor) and v.numel() == 1)]
    state = dict(optimizer.state.get(weights[place], {}))
    return _Outcome(weights[place].detach() - starts[place], state, repr(numbers), optimizer)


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
