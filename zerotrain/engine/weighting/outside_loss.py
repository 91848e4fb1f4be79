"""Weights a loss that a loop of the user's own has computed, so that the ranks' parts add up to the joined batch's."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerotrain.engine.weighting import pooling
from zerotrain.engine.weighting.divisors import Finding, operation_of
from zerotrain.engine.weighting.summands import Cut, Summand
from zerotrain.engine.weighting.terms import Basis
from zerotrain.errors import InputError
from zerotrain.runtime import devices
from zerotrain.runtime.mesh.mesh import RankGroup
from zerotrain.tensors.means import Mean

_WAY_OUT = (
    "Write each mean whose count depends on the data as zerotrain.global_mean(total, count), or train on one rank."
)
_NO_GRADIENT = "engine.backward is given a loss that has no gradient. Was it computed under no_grad, or detached?"


class RankShare(NamedTuple):
    """This rank's `samples` of a batch of `total`. If the batch has fewer than there are ranks, each has all."""

    samples: int
    total: int


class _Reading(NamedTuple):
    """One way to read a rank's loss, without its graph. The ranks' means are paired if their forms are the same."""

    form: tuple[Any, ...]
    means: list[Basis]
    plain_divisors: list[float | None]
    inner_counts: list[tuple[float, ...] | None]


class _Report(NamedTuple):
    """What a rank tells the others. The last of the `readings` takes all means as one, and so fits any rank's."""

    readings: list[_Reading]
    global_means: list[Basis]
    has_gradient: bool
    problem: str | None


class OutsideLoss:
    """`tensor` is for the backward pass, and has its right gradient once `weigh` has been called."""

    def __init__(self, loss: Tensor) -> None:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(f"engine.backward takes a tensor with one number, and is given {got}.")
        self._factor = torch.ones((), device=devices.current())
        with torch.enable_grad():
            value = loss.as_subclass(Tensor).float().reshape(()).to(devices.current())
            self.tensor = value * self._factor
        # What this rank adds to the loss of the joined batch, and what is wrong with that, with the way out.
        self.amount = value.detach()
        self.problem: tuple[str, str] | None = None
        self._report: _Report | None = None

    def read(self, ranks: int, share: RankShare | None, calls: Sequence[range], means: Sequence[Mean]) -> None:
        """While the pass is open. Without this, the ranks' losses are averaged. `calls` are as for `Cut`."""
        self._fraction = share.samples / share.total if share else 1 / ranks
        samples = share.samples if share else None
        top = self.tensor.grad_fn
        self._means = {mean.value.grad_fn: mean for mean in means}
        self._cuts = [Cut(top, calls, self._means, samples)] * 2 if top else []
        if top and self._cuts[0].has_mean_over_samples:
            self._cuts[1] = Cut(top, calls, self._means, None)
        summands = self._cuts[0].summands if top else []
        problem = next((summand.problem for summand in summands if summand.problem), None)
        if not share and any(summand.kind == "sum" for summand in summands):
            problem = (
                "It is a sum, and only for the batches of engine.prepare is it known that the ranks' parts add up."
            )
        if top and self._cuts[0].pairs_samples(top):
            problem = "It compares the samples with each other, and each rank has only its own."
        readings = [self._reading(cut, samples) for cut in self._cuts] or [_Reading((), [], [], [])] * 2
        readings.append(self._as_one(readings[0], samples))
        self._report = _Report(readings, self._global_bases(summands), top is not None, problem)

    def weigh(self, world: RankGroup, part: float, loss_scale: float) -> None:
        """All ranks call this, once none needs another's weights. The loss is this `part` of the step's."""
        if self._report is None:
            if not self.tensor.requires_grad:
                raise InputError(_NO_GRADIENT)
            weight = 1 / world.size
        else:
            weight = self._pool(world.all_gather_alike(self._report), world.rank)
        self.amount = self.amount * (weight * part) if weight else torch.zeros_like(self.amount)
        # The engines average over the ranks. Autograd has saved the factor, and must not see this write.
        self._factor.data.fill_(weight * part * world.size * loss_scale)

    def _reading(self, cut: Cut, samples: int | None) -> _Reading:
        means = [summand for summand in cut.summands if summand.kind == "mean"]
        form = (*(operation_of(summand.node) for summand in means), *cut.constants)
        bases = [
            Basis(
                f"term {i + 1}" if len(means) > 1 else "loss",
                True,
                True,
                self._fraction,
                samples,
                findings=mean.findings,
            )
            for i, mean in enumerate(means)
        ]
        return _Reading(form, bases, [mean.plain_divisor for mean in means], [mean.inner_counts for mean in means])

    def _as_one(self, reading: _Reading, samples: int | None) -> _Reading:
        findings = [found for basis in reading.means for found in basis.findings]
        findings += [Finding("operand", "a division", value) for value in reading.form[len(reading.means) :]]
        basis = Basis("loss", True, True, self._fraction, samples, findings=tuple(findings))
        return _Reading((), [basis], [], [])

    def _global_bases(self, summands: list[Summand]) -> list[Basis]:
        nodes = {summand.node for summand in summands}
        self._means = {node: mean for node, mean in self._means.items() if node in nodes}
        places = [(i, len(self._means)) for i in range(len(self._means))]
        return [
            Basis("loss", True, True, self._fraction, place=place, counted=float(mean.count))
            for place, mean in zip(places, self._means.values(), strict=True)
        ]

    def _pool(self, reports: list[_Report], rank: int) -> float:
        """Give each summand its weight. Return the factor that all share."""
        if not any(report.has_gradient for report in reports):
            raise InputError(_NO_GRADIENT)
        way = next(i for i in itertools.count() if len({report.readings[i].form for report in reports}) == 1)
        readings = [report.readings[way] for report in reports]
        parts = [[*reading.means, *report.global_means] for reading, report in zip(readings, reports, strict=True)]
        totals = pooling.totals_of(parts)
        problems = [*(report.problem for report in reports), *_doubts(readings), *pooling.problems(parts, totals)]
        problem = next(filter(None, problems), None)
        if problem:
            self.problem = f"The loss depends on how the batch is split over the ranks. {problem}", _WAY_OUT
        if not self._cuts:
            return 0.0

        of_means = [pooling.weight_of(basis, totals) for basis in readings[rank].means]
        of_global = [pooling.weight_of(basis, totals) for basis in reports[rank].global_means]
        is_as_one = way == len(self._cuts)
        summands = self._cuts[0 if is_as_one else way].summands
        means = iter(of_means * len(summands) if is_as_one else of_means)
        weights = []
        for summand in summands:
            if summand.kind == "mean":
                weights.append(next(means))
            elif summand.kind == "global":
                weights.append(of_global[list(self._means).index(summand.node)])
            else:
                weights.append(1.0 if summand.kind == "sum" else self._fraction)
        return self._apply(summands, weights)

    def _apply(self, summands: list[Summand], weights: list[float]) -> float:
        is_uniform = all(math.isclose(weight, weights[0]) for weight in weights)
        common = weights[0] if weights and is_uniform else self._fraction
        # A node that the loss reaches twice has the same summands both times.
        for (parent, place), weight in {summand[:2]: w for summand, w in zip(summands, weights, strict=True)}.items():
            if not is_uniform:
                parent.register_hook(functools.partial(_scale_input, place, weight / common))
            if not weight:
                # A mean over nothing is NaN, and so may its gradient be.
                parent.next_functions[place][0].register_hook(_zero_inputs)
                self.amount = self.amount.nan_to_num()
        return common


def _doubts(readings: list[_Reading]) -> list[str]:
    doubts = []
    for divisors in zip(*(reading.plain_divisors for reading in readings), strict=True):
        if None not in divisors and len(set(divisors)) == 1:
            doubts.append(
                f"A sum in it is divided by {divisors[0]:g} on each rank, which may be a count or a constant. "
                f"If it is a constant, multiply by 1 / {divisors[0]:g}."
            )
    for counts in zip(*(reading.inner_counts for reading in readings), strict=True):
        if None not in counts and len(set(counts)) > 1:
            doubts.append(
                "It is an average of means with different counts, which may be those of a rank's samples or terms of "
                "the whole batch. If they are terms, multiply them by a constant in place of the division."
            )
    return doubts


def _scale_input(place: int, factor: float, gradients: tuple[Any, ...], _outputs: Any) -> tuple[Any, ...]:
    return tuple(each * factor if i == place and each is not None else each for i, each in enumerate(gradients))


def _zero_inputs(gradients: tuple[Any, ...], _outputs: Any) -> tuple[Any, ...]:
    return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)
