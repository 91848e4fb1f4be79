"""Logs and counts the samples that data.on_error="skip" has replaced."""

import logging
from collections.abc import Sequence

from zerotrain.data.fetcher import MicroBatch
from zerotrain.errors import TrainingError
from zerotrain.runtime.faults import guard
from zerotrain.runtime.mesh import ranks
from zerotrain.training.job.job import Job

log = logging.getLogger(__name__)

_FEWEST = 10
_SHARE = 0.01


def count(job: Job, micro_batches: Sequence[MicroBatch]) -> int:
    """How many the coming step has, over all ranks. Too many in one epoch stop the run before that step."""
    progress = job.progress
    length = job.source.length or 0
    own = [replaced for micro_batch in micro_batches for replaced in micro_batch.replaced]
    everyones = [replaced for of_rank in ranks.all_gather_object(own) for replaced in of_rank]
    epoch = progress.bad_epoch
    in_epoch = progress.bad_in_epoch
    for replaced in everyones:
        log.warning(f"A bad sample in step {progress.step + 1}: {replaced.report}")
        if replaced.epoch != epoch:
            epoch = replaced.epoch
            in_epoch = 0
        in_epoch += 1
        if in_epoch >= _FEWEST and in_epoch > _SHARE * length:
            raise guard.Halted(
                TrainingError(
                    f"{in_epoch} of the {length:,} samples of data.train could not be read in epoch {epoch}, which is "
                    f'more than the {_SHARE:.0%} that data.on_error="skip" allows. `zerotrain doctor CONFIG` names '
                    f"the bad ones. The last was {replaced.report}"
                )
            )
    progress.bad_epoch = epoch
    progress.bad_in_epoch = in_epoch
    progress.bad_samples += len(everyones)
    return len(everyones)
