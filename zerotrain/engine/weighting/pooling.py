"""From the counts of all the parts of a step: the weight of each term, and whether any weights can be right."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from zerotrain.engine.weighting.divisors import certain_count
from zerotrain.engine.weighting.terms import STATED, Basis

# A part is one micro-batch of one rank.
Part = Sequence[Basis]
# The counts of the whole step, by entry and by the place of a global mean in it.
Totals = dict[tuple[str, tuple[int, int] | None], float]

_TOLERANCE = 1e-4


def totals_of(parts: Sequence[Part]) -> Totals:
    """Of the terms whose count is certain in every part that has them."""
    totals: Totals = defaultdict(float)
    uncertain = set()
    for basis in (basis for part in parts for basis in part):
        count = _count_of(basis)
        if count is not None:
            totals[basis.key] += count
        elif basis.findings:
            uncertain.add(basis.key)
    return {key: total for key, total in totals.items() if key not in uncertain}


def agree(first: Totals, second: Totals) -> bool:
    return first.keys() == second.keys() and all(_close(first[key], second[key]) for key in first)


def _count_of(basis: Basis) -> float | None:
    """How many things the term is a mean over, if that is certain."""
    if basis.place is not None:
        return float(basis.counted)
    return certain_count(basis.findings)


def weight_of(basis: Basis, totals: Totals) -> float:
    count = _count_of(basis)
    if count is None:
        return basis.weight
    total = totals.get(basis.key, 0.0)
    if basis.place is not None or basis.is_clamped:
        return max(count, 1) / max(total, 1)
    return count / total if total else basis.weight


def problems(parts: Sequence[Part], totals: Totals) -> Iterator[str]:
    """Why the weighted terms would not add up to the loss of the joined batch."""
    rests = defaultdict(list)
    sizes = defaultdict(set)
    for basis in (basis for part in parts for basis in part if basis.is_optimised):
        if basis.problem:
            yield basis.problem
        if basis.place is not None:
            sizes[basis.entry].add(basis.place[1])
        elif any(found.operation != STATED for found in basis.findings):
            rests[basis.entry].append(basis)
    for entry, found in sizes.items():
        if len(found) > 1:
            yield (
                f'"{entry}" holds {min(found)} global means in one part of the batch and {max(found)} in another. '
                "Every part must take the same ones in the same order, with a count of 0 where it has nothing."
            )
    for entry, bases in rests.items():
        problem = _problem_of(bases, totals, is_in_all=len(bases) == len(parts))
        if problem:
            yield f'"{entry}" {problem}.'


def _problem_of(bases: list[Basis], totals: Totals, is_in_all: bool) -> str | None:
    """`bases` are those of one entry, in the parts that have it."""
    if all(found.kind == "sum" for basis in bases for found in basis.findings):
        return "is a sum, and the parts of the batch are averaged unless the model's loss_weight returns None"
    weights = [weight_of(basis, totals) for basis in bases]
    is_reweighted = not all(_close(weight, basis.weight) for weight, basis in zip(weights, bases, strict=True))
    rows = [[found for found in basis.findings if found.kind not in ("sum", "opaque")] for basis in bases]
    forms = {tuple(found.operation if is_reweighted else found.kind for found in row) for row in rows}
    if len(forms) > 1:
        return "is put together from other means in some parts of the batch than in others"
    for column in zip(*rows, strict=True):
        values = [float(found.value) for found in column]
        is_constant = all(_close(value, values[0]) for value in values)
        extremes = f"{min(values):g} in one part of the batch and {max(values):g} in another"
        if column[0].kind == "operand":
            if not is_constant:
                return f"applies {column[0].operation.lower()} to a number that differs between the parts of the batch"
        elif not is_in_all and bases[0].key not in totals:
            if not all(_is_per_sample(value, basis) for value, basis in zip(values, bases, strict=True)):
                return f"is divided by {values[0]:g} in one part of the batch, and has no such term in another"
        elif not _in_proportion(values, weights):
            if is_reweighted or (bases[0].key in totals and not is_constant):
                return "adds up means over different things, whose numbers differ between the parts of the batch"
            if not is_constant:
                return f"has a term that is divided by {extremes}"
    return None


def _is_per_sample(divisor: float, basis: Basis) -> bool:
    return basis.samples is not None and divisor % basis.samples == 0


def _in_proportion(values: list[float], weights: list[float]) -> bool:
    return all(_close(v * sum(weights), w * sum(values)) for v, w in zip(values, weights, strict=True))


def _close(first: float, second: float) -> bool:
    # A NaN is for the step's own check to report.
    return math.isclose(first, second, rel_tol=_TOLERANCE) or math.isnan(first + second)
