"""Turns each rank's view of the last few steps into one record per step."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from zerotrain.runtime import devices
from zerotrain.runtime.allocator import host_memory
from zerotrain.runtime.mesh import ranks
from zerotrain.training.job.job import Outcome

Record = dict[str, Any]


def numbers_of(record: Mapping[str, Any]) -> dict[str, float]:
    """Under the names that every tracker shows, such as `train/loss`."""
    return {f"{record['split']}/{key}": float(value) for key, value in record.items() if key not in ("split", "step")}


def make_record(fields: Record, values: Mapping[str, float], prefix: str) -> Record:
    """A record of zerotrain's `fields` and the user's `values`. One that is named like a field gets the prefix."""
    record = dict(fields)
    for name, value in values.items():
        key = name
        while key in record or (key != name and key in values):
            key = prefix + key
        record[key] = value
    return record


class Meters:
    def __init__(self) -> None:
        self._pending: list[tuple[Record, Outcome, dict[str, float]]] = []

    def add(self, shared: Record, outcome: Outcome, data_seconds: float, compute_seconds: float) -> None:
        """`shared` is what all ranks already agree on."""
        seconds = {"data_seconds": data_seconds, "compute_seconds": compute_seconds}
        self._pending.append((shared, outcome, {"step_seconds": data_seconds + compute_seconds, **seconds}))

    def collect(self) -> list[Record]:
        """The records since the last call, on rank 0. All ranks must call this."""
        pending = self._pending
        self._pending = []
        if not pending:
            return []
        steps = [(_weighted_entries(outcome), seconds) for _, outcome, seconds in pending]
        everyones = ranks.gather_object((steps, _machine_use()))
        if not everyones:
            return []
        uses = [use for _, use in everyones]
        use = {key: (max if "peak" in key else statistics.fmean)([u[key] for u in uses]) for key in uses[0]}
        return [
            _merge(shared, [of_rank[i] for of_rank, _ in everyones], use) for i, (shared, _, _) in enumerate(pending)
        ]


def _weighted_entries(outcome: Outcome) -> list[tuple[str, float, float | None]]:
    """Loss entries add up to the loss, even if only some ranks had them. Others are means where they exist."""
    return [
        (name, amount, None if "loss" in name or name in losses.summed else share)
        for losses in outcome.losses
        for name, (amount, share) in losses.weighted.items()
    ]


def _merge(shared: Record, of_ranks: list[Any], use: dict[str, float]) -> Record:
    record = {**shared, **{key: statistics.fmean(seconds[key] for _, seconds in of_ranks) for key in of_ranks[0][1]}}
    record |= use
    sums: dict[str, float] = defaultdict(float)
    shares: dict[str, float] = defaultdict(float)
    for entries, _ in of_ranks:
        for name, amount, share in entries:
            sums[name] += amount
            shares[name] = 1 if share is None else shares[name] + share
    means = {name: total / shares[name] for name, total in sums.items() if name != "loss"}
    return make_record(record, means, "model_")


def _machine_use() -> dict[str, float]:
    use = {"peak_host_mib": host_memory.peak_resident_bytes() / 2**20}
    if devices.on_gpu():
        use["peak_gpu_mib"] = torch.cuda.max_memory_allocated() / 2**20
        # This needs NVIDIA's optional management library, which raises errors of its own, as on a MIG slice.
        with contextlib.suppress(Exception):
            use["gpu_percent"] = torch.cuda.utilization()
    return use
