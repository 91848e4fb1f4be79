"""How much an optimizer keeps, learnt by trying it, and which rank gets which whole tensor."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from zerotrain.engine.optim.eight_bit.rule import coded_sizes
from zerotrain.engine.optim.groups import Group
from zerotrain.engine.optim.probe import OptimizerProbe, probe_optimizer
from zerotrain.runtime import devices
from zerotrain.torch_internals import tree_leaves

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class StateCost:
    """Bytes of each parameter's state that lies as the pieces do, and of the fullest rank's dealt state.

    `largest_dealt` and `largest_unfused` count the weights of the largest tensor that is updated whole, and of the
    largest that is updated in pieces with temporary tensors. `decoding` is how much larger a checkpoint has the state.
    """

    in_pieces: dict[str, int]
    dealt: int
    largest_dealt: int
    largest_unfused: int
    decoding: int


def deal(numels: Mapping[str, int], loads: list[int]) -> dict[str, int]:
    """Give each tensor, the largest first, to the rank that has least so far. `loads` is kept up to date."""
    owners = {}
    for name in sorted(numels, key=lambda name: -numels[name]):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += numels[name]
    return owners


def state_sizes(probe: OptimizerProbe, shape: Sequence[int]) -> list[int]:
    """The bytes of each tensor of the probe's state, grown to a parameter of this shape."""
    lengths = dict(zip(probe.shape, shape, strict=False)) | {math.prod(probe.shape): math.prod(shape), 1: 1}
    tensors = [leaf for leaf in tree_leaves(probe.state) if isinstance(leaf, torch.Tensor) and leaf.dim()]
    return [math.prod(lengths.get(n, n) for n in tensor.shape) * tensor.itemsize for tensor in tensors]


def state_cost(groups: Iterable[Group], shapes: Shapes, ranks: int) -> StateCost:
    """`shapes` are those of the trainable parameters."""
    in_pieces = dict[str, int]()
    whole = dict[str, int]()
    unfused = 0
    decoding = 0
    for group in groups:
        probes: dict[int, OptimizerProbe] = {}
        for name in group.names:
            if name not in shapes:
                continue
            shape = shapes[name]
            if len(shape) not in probes:
                probes[len(shape)] = probe_optimizer(group, name, shape, devices.current())
            saved = sum(state_sizes(probes[len(shape)], shape))
            held = sum(coded_sizes(math.prod(shape))) if group.state_bits == 8 else saved
            decoding += saved - held
            if not group.elementwise:
                whole[name] = held
                continue
            in_pieces[name] = held
            if not group.arguments.get("fused"):
                unfused = max(unfused, math.prod(shape))
    numels = {name: math.prod(shapes[name]) for name in whole}
    dealt = [0] * ranks
    for name, owner in deal(numels, [0] * ranks).items():
        dealt[owner] += whole[name]
    return StateCost(in_pieces, max(dealt), max(numels.values(), default=0), unfused, decoding)
