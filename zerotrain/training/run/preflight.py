"""Tries before the first step what would otherwise fail days later. None of it changes the run's result."""

import logging
import math
import shutil
import time

from zerotrain.checkpoint import store
from zerotrain.checkpoint.tensor_file import stored_shape
from zerotrain.errors import InputError
from zerotrain.runtime import console
from zerotrain.runtime.faults import guard
from zerotrain.runtime.mesh import ranks
from zerotrain.training.evaluation.evaluator import Evaluator, ValidationSet, as_scores, best_score, of_the_average
from zerotrain.training.evaluation.inference import Collected
from zerotrain.training.hooks import Hooks
from zerotrain.training.job.job import Job
from zerotrain.training.run_folder.folder import RunFolder
from zerotrain.utils.sizes import format_size

log = logging.getLogger(__name__)

# A metric that fails on one batch gets this many times more samples, for as long as that fits in these seconds.
_GROWTH = 4
_SECONDS = 30.0
_BUGS = (NameError, ImportError)
# What a sound metric may raise when an untrained model finds nothing.
_UNTRAINED = (ArithmeticError, IndexError, ValueError, AssertionError)
_WAY_OUT = "This was a trial before the first step. If a trained model would pass it, set evaluation.trial=False."


def try_all(job: Job, evaluator: Evaluator | None, hooks: Hooks, folder: RunFolder) -> None:
    guard.attempt("trying the save", _try_types, job)
    if ranks.rank() == 0:
        guard.attempt("trying the save", _try_room, job, folder)
    hooks.state_dict(too_early=True)
    guard.agree()
    if evaluator and job.config.evaluation.trial and job.progress.step < job.total_steps:
        for part in evaluator.sets:
            _try_evaluation(job, part)


def _try_types(job: Job) -> None:
    for name, entry in job.engine.state.entries.items():
        stored_shape(name, entry.dtype, entry.shape)


def _try_room(job: Job, folder: RunFolder) -> None:
    """Refuse what cannot fit. Saves by the clock and for a new best may not come, so they only warn."""
    state = job.engine.state
    checkpoint = job.config.checkpoint
    left = job.total_steps - job.progress.step
    saved = [entry for name, entry in state.entries.items() if name not in state.placement.unsaved]
    weights = sum(entry.numel * entry.dtype.itemsize for entry in saved)
    averaged = state.placement.trainable if state.average else ()
    size = weights + state.rules.saved_bytes() + 4 * sum(state.entries[name].numel for name in averaged)
    exported = weights * (2 if state.average else 1)
    existing = len(store.saved_steps(folder.path))
    disk = shutil.disk_usage(folder.path)

    def needed(saves: int, kept: int) -> int:
        # Each save is whole before the oldest goes, and the exported weights come last.
        at_most = min(kept + 1, existing + saves)
        at_end = min(kept, existing + saves)
        return max(max(at_most - existing, min(saves, 1)) * size, (at_end - existing) * size + exported)

    epochs = (checkpoint.every_epochs or math.inf) * job.steps_per_epoch
    certain = needed(math.ceil(left / min(checkpoint.every_steps or math.inf, epochs, left or 1)), checkpoint.keep)
    possible = needed(left, checkpoint.keep + bool(checkpoint.best))
    # Some mounted stores report no size at all.
    if disk.total and disk.free < possible:
        text = f"{format_size(disk.free)} is free for {folder.path}, and a checkpoint takes {format_size(size)}."
        way_out = "Make room, lower checkpoint.keep, or choose another --work-dir."
        if disk.free < certain:
            raise InputError(f"No space left for this run: {text} It needs {format_size(certain)}. {way_out}")
        log.warning(f"{text} This run may come to need {format_size(possible)}. {way_out}")


def _try_evaluation(job: Job, evaluator: ValidationSet) -> None:
    wanted = evaluator.batch_size
    names = list[set[str]]()
    started = time.monotonic()
    while True:
        began = time.monotonic()
        trial = guard.attempt("trying the metric", evaluator.with_spare_metric)
        if guard.agree(trial is None)[0] or trial is None:
            log.warning("evaluation.metric cannot be copied, so it is not tried before the first step.")
            return
        found = trial.records(job.engine, wanted)
        now = time.monotonic()
        is_whole = found.samples < wanted or found.samples == trial.length
        is_last = is_whole or now - started + _GROWTH * (now - began) > _SECONDS
        passed = ranks.rank() == 0 and guard.attempt(
            "trying the metric", _judge, job, trial, found, names, is_whole, is_last, dispensable=True
        )
        if guard.agree(bool(passed))[0]:
            return
        wanted *= _GROWTH


def _judge(
    job: Job, trial: ValidationSet, taken: Collected, names: list[set[str]], is_whole: bool, is_last: bool
) -> bool:
    """Whether the trial is over. `names` gathers the scores' names from each attempt."""
    best = trial.config.checkpoint.best
    scores = None
    try:
        with console.chatter():
            found = trial.compute(taken.records)
    except Exception as error:
        problem = error
        certain = isinstance(error, _BUGS) or (is_whole and not isinstance(error, _UNTRAINED))
    else:
        scores = trial.named(as_scores(found, seconds_per_sample=0.0))
        scores |= of_the_average(scores) if job.engine.ema else {}
    if scores is not None:
        names.append(set(scores))
        try:
            if (scheduler := job.schedule.scheduler) and scheduler.key and trial.owns(scheduler.key):
                scheduler.score_among(scores)
            return best is None or not trial.owns(best.key) or best_score(scores, best) is not None
        except InputError as error:
            # More samples bring more classes, and a metric may give no score at all for no detections.
            problem = error
            certain = bool(found) and (is_whole or (is_last and names[-2:] == [set(scores)] * 2))
    if certain:
        problem.add_note(_WAY_OUT)
        raise problem
    if is_last:
        log.warning(
            f"A trial evaluation of {taken.samples} samples failed, which may only mean that they are too few, or that "
            f"the model is untrained. {type(problem).__name__}: {problem}"
        )
    return is_last
