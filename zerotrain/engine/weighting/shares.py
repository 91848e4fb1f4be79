"""Each micro-batch's share of the step, as it is known before any forward pass: by `loss_weight`, or by its samples."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from zerotrain.data.fetcher import MicroBatch
from zerotrain.errors import InputError
from zerotrain.protocols import has
from zerotrain.runtime.mesh.mesh import RankGroup


class Count(NamedTuple):
    """How many things a loss is a mean over, in one micro-batch and in the whole step.

    With no `own` count the loss is a sum. A loop of the user's own knows no `total` before the step's last pass.
    """

    own: float | None
    total: float | None = None

    def weight(self, parts: int) -> float:
        """With no total, a guess that each of the step's `parts` has as many."""
        if self.own is None:
            return 1.0
        if self.total is None:
            return 1 / parts if self.own else 0.0
        return self.own / self.total if self.total else 0.0


class RankShare(NamedTuple):
    """This rank's `samples` of a prepared batch of `total`."""

    samples: int
    total: int

    @property
    def is_whole(self) -> bool:
        """If a batch has fewer samples than there are ranks, each rank has them all."""
        return self.samples == self.total


@dataclass(frozen=True)
class Share:
    """`entries` have counts of their own. Unless the user has `stated` it, `whole` is a guess that the graph checks."""

    whole: Count
    stated: bool
    entries: Mapping[str, Count] = field(default_factory=dict)
    # A loop that shares out its own batches does not tell.
    samples: int | None = None
    # The user has given the weight itself, so 0 means that the micro-batch is to be left out.
    is_weight: bool = False

    def count_of(self, entry: str) -> Count:
        return self.entries.get(entry, self.whole)

    def states(self, entry: str) -> bool:
        return self.stated or entry in self.entries


def share_alone(model: Any, micro_batch: MicroBatch) -> Share:
    """With its own counts, and no totals yet."""
    samples = len(micro_batch.samples)
    by_samples = Share(Count(samples), stated=False, samples=samples)
    return _as_stated(model, micro_batch.batch, f"samples {micro_batch.samples}", by_samples)


def share_in_own_loop(
    model: Any, batch: Any, weight: float | None, prepared: RankShare | None, ranks: int, accumulate: int
) -> Share:
    if weight is None and prepared and prepared.is_whole and ranks > 1:
        weight = 1 / (ranks * accumulate)
    if weight is not None:
        return Share(Count(float(weight), 1), stated=True, is_weight=True)
    guess = Share(Count(1, ranks * accumulate), stated=False)
    if prepared:
        guess = Share(Count(prepared.samples, prepared.total * accumulate), stated=False, samples=prepared.samples)
    return _as_stated(model, batch, "a batch", guess)


def _as_stated(model: Any, batch: Any, what: str, guess: Share) -> Share:
    def checked(count: Any) -> Count:
        if count is None:
            return Count(None)
        if not 0 <= float(count) < math.inf:
            raise InputError(f"The model's loss_weight is {float(count)} for {what}. It must be a count.")
        return Count(float(count))

    found = model.loss_weight(batch) if has(model, "loss_weight") else {}
    if isinstance(found, Mapping):
        return replace(guess, entries={name: checked(count) for name, count in found.items()})
    return replace(guess, whole=checked(found), stated=True)


def shares_of(world: RankGroup, model: Any, micro_batches: Sequence[MicroBatch], batch_size: int) -> list[Share]:
    """All ranks must call this."""
    own = [share_alone(model, micro_batch) for micro_batch in micro_batches]
    total: float = batch_size
    all_shares: list[Share] = []
    if has(model, "loss_weight"):
        total, by_entry = world.all_sum(sum(share.whole.own or 0 for share in own), any(s.entries for s in own))
        if by_entry:
            all_shares = [share for of_rank in world.all_gather_object(own) for share in of_rank]

    def with_total(name: str, count: Count) -> Count:
        return Count(count.own, sum(other.entries[name].own or 0 for other in all_shares if name in other.entries))

    shares = []
    for share in own:
        entries = {name: with_total(name, count) for name, count in share.entries.items()}
        shares.append(replace(share, whole=Count(share.whole.own, total), entries=entries))
    return shares
