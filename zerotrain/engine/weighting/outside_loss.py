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
from zerotrain.engine.weighting.shares import RankShare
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


class _Reading(NamedTuple):
    """One way to read a rank's loss, without its graph. The ranks' means are paired if their forms are the same."""

    # The operation of each mean, and what the means are divided by afterwards.
    form: tuple[tuple[str, ...], tuple[float, ...]] = (), ()
    means: Sequence[Basis] = ()
    plain_divisors: Sequence[float | None] = ()
    inner_counts: Sequence[tuple[float, ...] | None] = ()


class _Report(NamedTuple):
    """What a rank tells the others. The last of the `readings` takes all means as one, and so fits any rank's."""

    readings: list[_Reading]
    global_means: list[Basis]
    has_gradient: bool
    problem: str | None


class Terms:
    """A rank's loss, as its graph shows it. Make it while the pass is open. `calls` are as for `Cut`."""

    def __init__(
        self, loss: Tensor, ranks: int, share: RankShare | None, calls: Sequence[range], means: Sequence[Mean]
    ) -> None:
        # The weight of a term that nothing more is known of.
        self.fraction = share.samples / share.total if share else 1 / ranks
        self._samples = share.samples if share else None
        recorded = {mean.value.grad_fn: mean for mean in means}
        by_sample = Cut(loss.grad_fn, calls, recorded, self._samples)
        # A division by the number of a rank's samples may be one by a constant, if the other ranks have it too.
        by_term = Cut(loss.grad_fn, calls, recorded, None) if by_sample.has_mean_over_samples else by_sample
        # One for each of the readings.
        self._cuts = [by_sample, by_term, by_sample]
        nodes = {summand.node for summand in by_sample.summands}
        self._global_means = {node: mean for node, mean in recorded.items() if node in nodes}
        readings = [self._reading(by_sample), self._reading(by_term)]
        readings.append(self._as_one(readings[0]))
        problem = _problem_of(by_sample, is_prepared=share is not None)
        self.report = _Report(readings, self._global_bases(), loss.requires_grad, problem)

    def weights(self, way: int, totals: pooling.Totals) -> dict[Summand, float]:
        """By the reading of that number, which all ranks have alike."""
        reading = self.report.readings[way]
        # The last reading has one weight for all means.
        of_means = itertools.cycle([pooling.weight_of(basis, totals) for basis in reading.means])
        of_global = dict(zip(self._global_means, self.report.global_means, strict=True))
        weights = {}
        for summand in self._cuts[way].summands:
            if summand.kind == "mean":
                weights[summand] = next(of_means)
            elif summand.kind == "global":
                weights[summand] = pooling.weight_of(of_global[summand.node], totals)
            else:
                weights[summand] = 1.0 if summand.kind == "sum" else self.fraction
        return weights

    def _basis(self, entry: str, **known: Any) -> Basis:
        return Basis(entry, is_optimised=True, has_gradient=True, weight=self.fraction, samples=self._samples, **known)

    def _reading(self, cut: Cut) -> _Reading:
        means = [summand for summand in cut.summands if summand.kind == "mean"]
        names = ["loss"] if len(means) == 1 else [f"term {i + 1}" for i in range(len(means))]
        return _Reading(
            form=(tuple(operation_of(mean.node) for mean in means), tuple(cut.constants)),
            means=[self._basis(name, findings=mean.findings) for name, mean in zip(names, means, strict=True)],
            plain_divisors=[mean.plain_divisor for mean in means],
            inner_counts=[mean.inner_counts for mean in means],
        )

    def _as_one(self, reading: _Reading) -> _Reading:
        findings = [found for basis in reading.means for found in basis.findings]
        _, constants = reading.form
        findings += [Finding("operand", "a division", constant) for constant in constants]
        return _Reading(means=[self._basis("loss", findings=tuple(findings))])

    def _global_bases(self) -> list[Basis]:
        means = list(self._global_means.values())
        return [self._basis("loss", place=(i, len(means)), counted=float(mean.count)) for i, mean in enumerate(means)]


class OutsideLoss:
    """`tensor` is for the backward pass, and has its right gradient once `weigh` has been called.

    Unless it has been given its `terms` by then, the ranks' losses are averaged.
    """

    def __init__(self, loss: Tensor) -> None:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(f"engine.backward takes a tensor with one number, and is given {got}.")
        self._factor = torch.ones((), device=devices.current())
        with torch.enable_grad():
            value = loss.as_subclass(Tensor).float().reshape(()).to(devices.current())
            self.tensor = value * self._factor
        self.terms: Terms | None = None
        # What this rank adds to the loss of the joined batch, and what is wrong with that, with the way out.
        self.amount = value.detach()
        self.problem: tuple[str, str] | None = None

    def weigh(self, world: RankGroup, part: float, loss_scale: float) -> None:
        """All ranks call this, once none needs another's weights. The loss is this `part` of the step's."""
        if self.terms:
            weight = self._scale_terms(self._pool(self.terms, world), self.terms.fraction)
        elif self.tensor.requires_grad:
            weight = 1 / world.size
        else:
            raise InputError(_NO_GRADIENT)
        self.amount = self.amount * (weight * part)
        # The engines average over the ranks. Autograd has saved the factor, and must not see this write.
        self._factor.data.fill_(weight * part * world.size * loss_scale)

    def _pool(self, terms: Terms, world: RankGroup) -> dict[Summand, float]:
        reports = world.all_gather_alike(terms.report)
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
        return terms.weights(way, totals)

    def _scale_terms(self, weights: dict[Summand, float], usual: float) -> float:
        """Return the weight of the whole loss. Terms that have another get the difference on their own edges."""
        first = next(iter(weights.values()), usual)
        is_uniform = all(math.isclose(weight, first) for weight in weights.values())
        for summand, weight in weights.items():
            if not is_uniform:
                summand.parent.register_hook(functools.partial(_scale_input, summand.place, weight / usual))
            if not weight:
                # A mean over nothing is NaN, and so may its gradient be.
                summand.node.register_hook(_zero_inputs)
                self.amount = self.amount.nan_to_num()
        return first if is_uniform else usual


def _problem_of(cut: Cut, is_prepared: bool) -> str | None:
    if cut.mixes_samples:
        return "It compares the samples with each other or takes a statistic of them, and each rank has only its own."
    if not is_prepared and any(summand.kind == "sum" for summand in cut.summands):
        return "It is a sum, and only for the batches of engine.prepare is it known that the ranks' parts add up."
    return next((summand.problem for summand in cut.summands if summand.problem), None)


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
