"""Cuts a micro-batch's loss entries into terms, each of which takes one weight."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zerotrain.engine.model.losses import Losses
from zerotrain.engine.weighting.divisors import Finding, read_divisors
from zerotrain.engine.weighting.shares import Share
from zerotrain.errors import InputError
from zerotrain.tensors.means import Mean
from zerotrain.torch_internals import version_of

# In place of an operation, for a count that the model has stated.
STATED = "loss_weight"


class Basis(NamedTuple):
    """All that a term's weight rests on. It is free of the term's value, so equal micro-batches have equal ones."""

    entry: str
    is_optimised: bool
    has_gradient: bool
    # What `loss_weight` or the samples give.
    weight: float
    samples: int | None = None
    # Of an entry's global means: which this is, of how many, and its count.
    place: tuple[int, int] | None = None
    counted: Tensor | float = 0.0
    # Of the rest of an entry: what the graph shows, or the count that an own loop must still pool.
    findings: tuple[Finding, ...] = ()
    # Its count is 0, and it was divided by 1.
    is_clamped: bool = False
    # Why no weight is right.
    problem: str | None = None

    @property
    def key(self) -> tuple[str, tuple[int, int] | None]:
        """The same for this term in all parts of the batch."""
        return self.entry, self.place


class Term(NamedTuple):
    value: Tensor
    basis: Basis


def terms_of(losses: Losses, means: Sequence[Mean], share: Share, parts: int) -> list[Term]:
    """An entry is the sum of its global means, each with its factor, and a rest. The step has so many `parts`."""
    unknown = [name for name, count in share.entries.items() if count.own != 0 and name not in losses.entries]
    if unknown:
        returned = f"a dict of {', '.join(losses.entries)}" if losses.entries else "a tensor"
        raise InputError(f'The model\'s loss_weight counts for "{unknown[0]}", and its forward returned {returned}.')
    terms = []
    for name, entry in losses.named().items():
        is_optimised = name in losses.optimised()
        basis = Basis(name, is_optimised, entry.requires_grad, share.count_of(name).weight(parts), share.samples)
        found = split_off_means(entry, means)
        if found is None:
            found = []
            problem = f'"{name}" is not linear in its global_mean, so no parts add up to it.'
            basis = basis._replace(problem=problem if is_optimised else None)
        for i, (value, mean) in enumerate(found):
            terms.append(Term(value, basis._replace(place=(i, len(found)), counted=mean.count)))
        if found and found[0][0] is entry:
            continue
        rest = entry
        for value, _ in found:
            rest = rest - value
        if not basis.weight and not share.is_weight and is_optimised and not found:
            basis = _with_no_count(entry, basis, share, parts)
        if parts > 1:
            basis = basis._replace(findings=_findings(entry, basis, share, means))
        terms.append(Term(rest, basis))
    return terms


def split_off_means(entry: Tensor, means: Sequence[Mean]) -> list[tuple[Tensor, Mean]] | None:
    """Each of the `means` that `entry` holds, times its factor. None if a factor depends on a mean."""
    for mean in means:
        if entry.data_ptr() == mean.given.data_ptr() and not version_of(mean.given):
            return [(entry, mean)]
    if not means or not entry.requires_grad:
        return []
    values = [mean.value for mean in means]
    # A factor may be learnt, and then needs its own gradient.
    factors = torch.autograd.grad(entry, values, create_graph=True, allow_unused=True)
    learnt = [factor for factor in factors if factor is not None and factor.requires_grad]
    if learnt:
        slopes = torch.autograd.grad(learnt, values, retain_graph=True, allow_unused=True)
        if any(slope is not None for slope in slopes):
            return None
    pairs = zip(factors, means, strict=True)
    return [((factor * mean.value).to(entry), mean) for factor, mean in pairs if factor is not None]


def _findings(entry: Tensor, basis: Basis, share: Share, means: Sequence[Mean]) -> tuple[Finding, ...]:
    if not share.states(basis.entry):
        return tuple(read_divisors(entry, share.samples, {mean.value.grad_fn for mean in means}))
    own, total = share.count_of(basis.entry)
    if own is not None and total is None and basis.weight:
        return (Finding("mean", STATED, own),)
    return ()


def _with_no_count(entry: Tensor, basis: Basis, share: Share, parts: int) -> Basis:
    """A mean over nothing is 0 or NaN, and is left out. A focal loss with no positives is neither, and counts."""
    value = float(entry.detach())
    if not entry.requires_grad or value == 0 or not math.isfinite(value):
        return basis
    outermost = [found for found in read_divisors(entry, share.samples, ()) if not found.is_divided]
    if parts == 1 or all(found.kind == "divisor" and float(found.value) == 1 for found in outermost):
        return basis._replace(weight=1 / max(share.count_of(basis.entry).total or 0, 1), is_clamped=True)
    return basis._replace(
        problem=f'The model\'s loss_weight is 0 for a part of the batch whose "{basis.entry}" is {value:.3g}, so that '
        "is not a mean over what loss_weight counts."
    )
