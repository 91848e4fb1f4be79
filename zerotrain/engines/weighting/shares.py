"""Each micro-batch's share of the step, as it is known before any forward pass: by `loss_weight`, or by its samples."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zerotrain.data.fetcher import MicroBatch
from zerotrain.errors import InputError
from zerotrain.protocols import has
from zerotrain.runtime import ranks


class Count(NamedTuple):
    """How many things a loss is a mean over, in one micro-batch and in the whole step. None stands for a sum."""

    own: float | None
    total: float = 1.0

    @property
    def weight(self) -> float:
        if self.own is None:
            return 1.0
        return self.own / self.total if self.total else 0.0


@dataclass(frozen=True)
class Share:
    """`entries` have counts of their own. Unless the user has `stated` it, `whole` is a guess that the graph checks."""

    whole: Count
    stated: bool
    entries: Mapping[str, Count] = field(default_factory=dict)
    # A loop of the user's own does not tell.
    samples: int | None = None

    def count_of(self, entry: str) -> Count:
        return self.entries.get(entry, self.whole)

    def states(self, entry: str) -> bool:
        return self.stated or entry in self.entries


def share_alone(model: Any, micro_batch: MicroBatch) -> Share:
    """With its own counts, and no totals yet."""

    def checked(count: Any) -> Count:
        if count is None:
            return Count(None)
        if not 0 <= float(count) < math.inf:
            raise InputError(
                f"The model's loss_weight is {float(count)} for samples {micro_batch.samples}. It must be a count."
            )
        return Count(float(count))

    samples = len(micro_batch.samples)
    found = model.loss_weight(micro_batch.batch) if has(model, "loss_weight") else {}
    if isinstance(found, Mapping):
        return Share(Count(samples), False, {name: checked(count) for name, count in found.items()}, samples)
    return Share(checked(found), True, {}, samples)


def shares_of(model: Any, micro_batches: Sequence[MicroBatch], batch_size: int) -> list[Share]:
    """All ranks must call this."""
    own = [share_alone(model, micro_batch) for micro_batch in micro_batches]
    total: float = batch_size
    everyones: list[Share] = []
    if has(model, "loss_weight"):
        total, by_entry = ranks.all_sum(sum(share.whole.own or 0 for share in own), any(s.entries for s in own))
        if by_entry:
            everyones = [share for of_rank in ranks.all_gather_object(own) for share in of_rank]

    def with_total(name: str, count: Count) -> Count:
        return Count(count.own, sum(other.entries[name].own or 0 for other in everyones if name in other.entries))

    shares = []
    for share in own:
        entries = {name: with_total(name, count) for name, count in share.entries.items()}
        shares.append(Share(Count(share.whole.own, total), share.stated, entries, share.samples))
    return shares
