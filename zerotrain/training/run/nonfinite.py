"""Says where a NaN or an infinity came from."""

import math
from collections.abc import Sequence

from zerotrain.data.fetcher import MicroBatch
from zerotrain.runtime.mesh import ranks
from zerotrain.training.job.job import Outcome


def explain(step: int, outcome: Outcome, micro_batches: Sequence[MicroBatch]) -> str:
    """The same words on every rank. All ranks must call this."""
    in_loss = []
    taken = []
    for micro_batch, losses in zip(micro_batches, outcome.losses, strict=True):
        taken += micro_batch.samples
        if not math.isfinite(losses.part_of_step()):
            entries = {name: losses.entries[name] for name in losses.summed} or {"loss": losses.total}
            # A total's parts tell more than it does.
            entries |= {name: value for name, value in losses.entries.items() if "loss" in name}
            bad = ", ".join(f"{name}={float(value)}" for name, value in entries.items() if not math.isfinite(value))
            in_loss.append(f"rank {ranks.rank()}, samples {micro_batch.samples}: {bad}")
    everyones = ranks.all_gather_object((in_loss, f"rank {ranks.rank()}, samples {taken}"))
    lines = [line for found, _ in everyones for line in found]
    if not lines:
        lines = ["every loss entry is finite; the step took", *(samples for _, samples in everyones[:16])]
    result = outcome.result
    for kind, names in [("gradients of", result.nonfinite_parameters), ("the buffers", result.nonfinite_buffers)]:
        if names:
            lines.append(f"{kind} {', '.join(names[:8])}" + (f" and {len(names) - 8} more" if len(names) > 8 else ""))
    if result.nonfinite_buffers and math.isfinite(result.loss):
        lines.append("if a buffer is meant to hold NaN, register it with persistent=False")
    return f"Non-finite values at step {step}:\n  " + "\n  ".join(lines)
