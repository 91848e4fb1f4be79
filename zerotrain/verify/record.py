"""Runs the trainer's own step on the ranks, and records it."""

import contextlib
import itertools
from pathlib import Path

import torch

from zerotrain.config.schema import Config
from zerotrain.data.fetcher import MicroBatch
from zerotrain.engines.state import MASK
from zerotrain.errors import TrainingError
from zerotrain.runtime import ranks
from zerotrain.training import nonfinite
from zerotrain.training.job import Job
from zerotrain.training.sparsity import Sparsity
from zerotrain.verify import trace


def record(folder: Path, steps: int, config: Config) -> None:
    job = Job(config)
    state = job.engine.state
    with contextlib.closing(job.engine), job.batches() as batches:
        if config.sparsity:
            Sparsity(config.sparsity, state, config.train.seed, pretrained=False).before_train()
        start = trace.Start(state.read(), state.read(MASK), "max_exp_avg_sq" in state.moments, torch.get_num_threads())
        _save(folder, "start", start)
        del start
        for step, micro_batches in enumerate(itertools.islice(batches, steps)):
            _save(folder, str(step), _step(job, micro_batches))


def _step(job: Job, micro_batches: list[MicroBatch]) -> trace.StepTrace:
    engine, phases, gradients = job.engine, [], {}

    def after(phase: str) -> None:
        phases.append(phase)
        if phase == "backward" and phases.count(phase) == len(micro_batches):
            gradients.update(engine.read_gradients())

    momentum = job.schedule.momentum(engine.updates)
    outcome = job.step(micro_batches, after)
    result = outcome.result
    if not result.applied:
        raise TrainingError(nonfinite.explain(job.progress.step, outcome, micro_batches))
    return trace.StepTrace(result.loss, result.grad_norm, outcome.lr, momentum, gradients, engine.state.read())


def _save(folder: Path, name: str, part: trace.Start | trace.StepTrace) -> None:
    if ranks.rank() == 0:
        trace.save(folder, name, part)
