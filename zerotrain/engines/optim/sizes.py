"""How much an optimizer keeps, learnt by trying it, and which rank gets which whole tensor."""

import fnmatch
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.utils._pytree import tree_leaves

from zerotrain.config.optimizer import OptimizerConfig
from zerotrain.engines.optim.built import adopted_group
from zerotrain.engines.optim.groups import Group, make_groups
from zerotrain.engines.optim.trial import Trial, try_out
from zerotrain.runtime import devices

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class StateCost:
    """Bytes of all state that lies as the pieces do, of the fullest rank's dealt state, and of an update on top."""

    sharded: int
    dealt: int
    scratch: int


def deal(numels: Mapping[str, int], loads: list[int]) -> dict[str, int]:
    """Give each tensor, the largest first, to the rank that has least so far. `loads` is kept up to date."""
    owners = {}
    for name in sorted(numels, key=lambda name: -numels[name]):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += numels[name]
    return owners


def state_bytes(trial: Trial, shape: Sequence[int]) -> int:
    """The trial's state, grown to a parameter of this shape."""
    lengths = dict(zip(trial.shape, shape, strict=False)) | {math.prod(trial.shape): math.prod(shape), 1: 1}
    tensors = [leaf for leaf in tree_leaves(trial.state) if isinstance(leaf, torch.Tensor) and leaf.dim()]
    return sum(math.prod(lengths.get(n, n) for n in tensor.shape) * tensor.itemsize for tensor in tensors)


def state_cost(config: OptimizerConfig, shapes: Shapes, ranks: int) -> StateCost:
    """`shapes` are those of the trainable parameters."""
    sharded, whole = 0, {}
    for group in _groups(config, shapes):
        trials: dict[int, Trial] = {}
        for name in group.names:
            if (axes := len(shapes[name])) not in trials:
                trials[axes] = try_out(group, name, shapes[name], devices.current())
            if group.elementwise:
                sharded += state_bytes(trials[axes], shapes[name])
            else:
                whole[name] = state_bytes(trials[axes], shapes[name])
    numels, held = {name: math.prod(shapes[name]) for name in whole}, [0] * ranks
    for name, owner in deal(numels, [0] * ranks).items():
        held[owner] += whole[name]
    return StateCost(sharded, max(held), 8 * max(numels.values(), default=0))


def _groups(config: OptimizerConfig, shapes: Shapes) -> list[Group]:
    # A built optimizer's groups have no names to go by, and a pattern may match frozen parameters alone.
    if config.built is not None:
        return [adopted_group(config.built, config.built.param_groups[0], list(shapes))]
    parts = [replace(part, match=[p for p in part.match if fnmatch.filter(shapes, p)]) for part in config.groups]
    return make_groups(replace(config, groups=parts), shapes, {name: name for name in shapes})
