"""Weighs the ranks' and micro-batches' losses, so that their sum is the loss of the joined batch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from zerotrain.data.fetcher import MicroBatch
from zerotrain.errors import InputError
from zerotrain.protocols import has
from zerotrain.runtime import ranks


class Counts(NamedTuple):
    """How many things a micro-batch's loss is a mean over, and the same for single entries. None stands for a sum."""

    whole: float | None
    entries: dict[str, float | None]


class Share(NamedTuple):
    """A micro-batch's part of the step's loss, and by what factor the parts of single entries differ from it."""

    part: float
    scales: dict[str, float]


def counts_of(model: Any, micro_batch: MicroBatch) -> Counts:
    def checked(count: Any) -> float | None:
        if count is not None and not 0 <= (count := float(count)) < math.inf:
            raise InputError(
                f"The model's loss_weight is {count} for samples {micro_batch.samples}. It must be a count."
            )
        return count

    found = model.loss_weight(micro_batch.batch) if has(model, "loss_weight") else {}
    if isinstance(found, Mapping):
        return Counts(len(micro_batch.samples), {name: checked(count) for name, count in found.items()})
    return Counts(checked(found), {})


def shares_of(model: Any, micro_batches: Sequence[MicroBatch], batch_size: int) -> list[Share]:
    """All ranks must call this."""
    own = [counts_of(model, micro_batch) for micro_batch in micro_batches]
    if not has(model, "loss_weight"):
        return [Share(len(micro_batch.samples) / batch_size, {}) for micro_batch in micro_batches]
    total, by_entry = ranks.all_sum(sum(counts.whole or 0 for counts in own), any(counts.entries for counts in own))
    everyones = [counts for of_rank in ranks.all_gather_object(own) for counts in of_rank] if by_entry else []
    shares = []
    for whole, entries in own:
        part = _part(whole, total)
        totals = {name: sum(other.entries.get(name) or 0 for other in everyones) for name in entries}
        shares.append(Share(part, {name: _part(count, totals[name]) / part for name, count in entries.items()}))
    return shares


def _part(count: float | None, total: float) -> float:
    return 1.0 if count is None else count / total if total else 0.0
