"""Says where a NaN or an infinity came from."""

import math
from collections.abc import Sequence

from zerotrain.data.fetcher import MicroBatch
from zerotrain.engine.model.losses import Losses
from zerotrain.runtime.mesh import ranks
from zerotrain.training.job.job import Outcome

_MOST_RANKS = 16
_MOST_NAMES = 8


def explain(step: int, outcome: Outcome, micro_batches: Sequence[MicroBatch]) -> str:
    """The same words on every rank. All ranks must call this."""
    lines = _losses_by_rank(outcome, micro_batches)
    result = outcome.result
    if result.nonfinite_parameters:
        lines.append(f"gradients of {_first_few(result.nonfinite_parameters)}")
    if result.nonfinite_buffers:
        lines.append(f"the buffers {_first_few(result.nonfinite_buffers)}")
        if math.isfinite(result.loss):
            lines.append("if a buffer is meant to hold NaN, register it with persistent=False")
    return f"Non-finite values at step {step}:\n  " + "\n  ".join(lines)


def _losses_by_rank(outcome: Outcome, micro_batches: Sequence[MicroBatch]) -> list[str]:
    """A line for each micro-batch whose loss is not finite. If there is none, all of the step's samples are suspect."""
    in_loss = []
    taken = []
    for micro_batch, losses in zip(micro_batches, outcome.losses, strict=True):
        taken += micro_batch.samples
        if not math.isfinite(losses.part_of_step()):
            in_loss.append(f"rank {ranks.rank()}, samples {micro_batch.samples}: {_nonfinite_entries(losses)}")
    everyones = ranks.all_gather_object((in_loss, f"rank {ranks.rank()}, samples {taken}"))
    lines = [line for of_rank, _ in everyones for line in of_rank]
    if lines:
        return lines
    return ["every loss entry is finite; the step took", *(samples for _, samples in everyones[:_MOST_RANKS])]


def _nonfinite_entries(losses: Losses) -> str:
    entries = {name: losses.entries[name] for name in losses.summed} or {"loss": losses.total}
    # A total's parts tell more than it does.
    entries |= {name: value for name, value in losses.entries.items() if "loss" in name}
    return ", ".join(f"{name}={float(value)}" for name, value in entries.items() if not math.isfinite(value))


def _first_few(names: list[str]) -> str:
    text = ", ".join(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        text += f" and {len(names) - _MOST_NAMES} more"
    return text
