"""Dynamic sparse training: masks that are pruned by magnitude and regrown at random.

Between mask updates nothing is gathered. The engine keeps dead weights and their gradients at exactly zero.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch

from zerotrain.config.schema import SparsityConfig
from zerotrain.engine.state.state import State
from zerotrain.errors import InputError
from zerotrain.protocols.step_result import StepResult
from zerotrain.runtime import seeds
from zerotrain.training.hooks import Run
from zerotrain.training.job.schedules import cosine
from zerotrain.utils.patterns import select

Block = tuple[slice, ...]


def blocks_of(name: str, shape: Sequence[int], splits: Sequence[Sequence[int]]) -> list[Block]:
    """The groups that `splits` cut along a parameter's leading axes. Each is pruned and regrown on its own."""
    for axis, cuts in enumerate(splits):
        ends = (cuts[0], cuts[-1]) if cuts else None
        if axis >= len(shape) or ends != (0, shape[axis]) or list(cuts) != sorted(set(cuts)):
            raise InputError(
                f"sparsity.group_splits[{axis}]={list(cuts)} must rise from 0 to the length of axis {axis} "
                f"of {name}, whose shape is {list(shape)}."
            )
    by_axis = [[slice(start, stop) for start, stop in itertools.pairwise(cuts)] for cuts in splits]
    return list(itertools.product(*by_axis))


def erk_densities(shapes: Sequence[Sequence[int]], density: float) -> list[float]:
    """Densities that follow sum(shape) / prod(shape), none above 1, with `density` of all weights alive."""
    sizes = [math.prod(shape) for shape in shapes]
    dense: set[int] = set()
    while True:
        rest = [i for i in range(len(shapes)) if i not in dense]
        budget = density * sum(sizes) - sum(sizes[i] for i in dense)
        scale = budget / sum(sum(shapes[i]) for i in rest)
        densities = [1.0 if i in dense else scale * sum(shapes[i]) / sizes[i] for i in range(len(shapes))]
        if max(densities) <= 1:
            return densities
        dense |= {i for i in rest if densities[i] > 1}


class Sparsity:
    """A hook. With `pretrained`, first masks keep the largest weights; otherwise they are random."""

    def __init__(self, config: SparsityConfig, state: State, seed: int, pretrained: bool) -> None:
        self.config = config
        self.state = state
        self.seed = seed
        self.pretrained = pretrained
        trainable = state.trainable()
        names = [name for name in state.entries if name in trainable]
        self.blocks = {
            name: blocks_of(name, state.entries[name].shape, config.group_splits)
            for name in select(names, config.match, "sparsity.match")
        }

    def before_train(self, _run: Run | None = None) -> None:
        """Make the masks that did not come from a checkpoint."""
        shapes = {
            (name, i): torch.empty(self.state.entries[name].shape, device="meta")[block].shape
            for name, blocks in self.blocks.items()
            for i, block in enumerate(blocks)
        }
        if self.config.distribution == "erk":
            values = erk_densities(list(shapes.values()), self.config.density)
        else:
            values = [self.config.density] * len(shapes)
        densities = dict(zip(shapes, values, strict=True))

        def first(
            name: str, i: int, weight: torch.Tensor, _alive: torch.Tensor, random: torch.Generator
        ) -> torch.Tensor:
            if self.pretrained:
                order = weight.abs().argsort(descending=True, stable=True)
            else:
                order = torch.randperm(len(weight), generator=random)
            alive = torch.zeros(len(weight), dtype=torch.bool)
            alive[order[: round(densities[name, i] * len(weight))]] = True
            return alive

        self._rewrite([name for name in self.blocks if name not in self.state.masks], 0, first)

    def after_step(self, run: Run, result: StepResult) -> None:
        config = self.config
        updates = run.engine.updates
        if not result.applied or updates % config.every_steps or updates >= config.until * run.total_steps:
            return
        rate = cosine(config.prune_rate, config.final_prune_rate, updates / run.total_steps)

        def move(
            _name: str, _i: int, weight: torch.Tensor, alive: torch.Tensor, random: torch.Generator
        ) -> torch.Tensor:
            living = alive.nonzero()[:, 0]
            count = math.ceil(rate * len(living))
            smallest = weight[living].abs().argsort(stable=True)[:count]
            alive[living[smallest]] = False
            dead = (~alive).nonzero()[:, 0]
            regrown = torch.randperm(len(dead), generator=random)[:count]
            alive[dead[regrown]] = True
            return alive

        self._rewrite(list(self.blocks), updates, move)

    def _rewrite(self, names: list[str], updates: int, choose: Callable[..., torch.Tensor]) -> None:
        """Every rank computes each whole mask alike, one tensor at a time, and keeps its own piece of it."""
        pieces = self.state.pieces()
        for name in self.state.placement.storage.in_turn(names):
            piece = pieces[name]
            known = self.state.masks.get(name)
            weight = self.state.gather(name, piece, piece.weight)
            mask = torch.ones_like(weight, dtype=torch.bool) if known is None else self.state.gather(name, piece, known)
            random = torch.Generator().manual_seed(seeds.derive("sparsity", self.seed, name, updates))
            for i, block in enumerate(self.blocks[name]):
                chosen = choose(name, i, weight[block].flatten(), mask[block].flatten().clone(), random)
                mask[block] = chosen.view(mask[block].shape)
            self.state.set_mask(name, piece, mask)
        self.state.refresh()
