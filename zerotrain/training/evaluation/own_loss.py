"""Scores a model that has no metric by its own loss entries."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from zerotrain.data.fetcher import MicroBatch
from zerotrain.engine.engine import Engine
from zerotrain.engine.weighting.divisors import certain_count, read_divisors
from zerotrain.engine.weighting.labels import with_counted_labels
from zerotrain.engine.weighting.shares import share_alone
from zerotrain.engine.weighting.terms import split_off_means
from zerotrain.protocols import has
from zerotrain.runtime import devices
from zerotrain.runtime.faults import guard
from zerotrain.runtime.mesh import ranks
from zerotrain.tensors import means
from zerotrain.tensors.batches import to_device

# The place of what is left of an entry without its global means.
_REST = -1


class Sum(NamedTuple):
    """One term of an entry, summed over so many items."""

    amount: float
    items: float
    # A global mean over nothing is its total.
    fewest: float = 0.0


class LossRecord(NamedTuple):
    """One batch's terms, by their entry and their place in it. Those of the entries in `optimised` make up the loss."""

    sums: dict[tuple[str, int], Sum]
    optimised: tuple[str, ...]


def learn_objective(engine: Engine, example: Callable[[], Any], samples: str) -> None:
    """Only a pass with gradients tells a total from its parts. Make one if no step has. All ranks must call this."""
    objective = engine.objective

    def trace() -> None:
        batch = to_device(example(), devices.current())
        with torch.enable_grad():
            objective.read(engine.model(batch), devices.current())

    objective.optimised = set().union(*ranks.all_gather_object(objective.optimised))
    if not (objective.patterns or objective.optimised):
        engine.infer(lambda: guard.attempt(f"predicting {samples}", trace))


def with_means(model: Callable[[Any], Any], batch: Any) -> tuple[Any, list[means.Mean]]:
    """The model's output, and the global means that it took."""
    with means.recorded() as taken:
        output = model(batch) if has(model, "loss_weight") else with_counted_labels(model, batch)
    return output, taken


def loss_record(engine: Engine, output: Any, taken: list[means.Mean], micro_batch: MicroBatch) -> LossRecord:
    losses = engine.objective.read(output, devices.current(), traced=False)
    share = share_alone(engine.model, micro_batch)
    sums = {}
    for name, entry in losses.named().items():
        with torch.enable_grad():
            found = split_off_means(entry, taken) or []
        rest = float(entry.detach())
        for place, (value, mean) in enumerate(found):
            count = float(mean.count)
            sums[name, place] = Sum(float(value.detach()) * max(count, 1), count, fewest=1)
            rest -= float(value.detach())
        own = share.count_of(name).own
        if not share.states(name):
            findings = read_divisors(entry, share.samples, {mean.value.grad_fn for mean in taken})
            counted = certain_count(findings)
            if counted is not None:
                own = counted
        is_loss = "loss" in name or name in losses.summed
        if own is None:
            # A sum is reported per sample, which does not depend on the batches.
            size = len(micro_batch.samples)
            sums[name, _REST] = Sum(rest if is_loss else rest * size, size)
        elif own:
            sums[name, _REST] = Sum(rest * own, own)
        elif is_loss and math.isfinite(rest):
            # A focal loss with no positives.
            sums[name, _REST] = Sum(rest, 0)
    return LossRecord(sums, losses.optimised())


def mean_losses(records: Sequence[LossRecord]) -> dict[str, float]:
    terms = defaultdict(list)
    for record in records:
        for key, found in record.sums.items():
            terms[key].append(found)
    entries: dict[str, float] = defaultdict(float)
    for (name, _), sums in terms.items():
        count = max(sum(found.items for found in sums), sums[0].fewest)
        if count:
            entries[name] += sum(found.amount for found in sums) / count
    optimised = {name for record in records for name in record.optimised}
    parts = [mean for name, mean in entries.items() if name in optimised]
    if parts:
        entries["loss"] = sum(parts)
    return dict(entries)
