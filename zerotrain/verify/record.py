"""Runs the trainer's own step and the config's hooks on the ranks, and records them."""

import contextlib
import itertools
from pathlib import Path
from typing import Any

import torch

from zerotrain.config.schema import Config
from zerotrain.data.fetcher import MicroBatch
from zerotrain.engines.state import MASK
from zerotrain.engines.step_result import StepResult
from zerotrain.errors import TrainingError
from zerotrain.runtime import guard, ranks
from zerotrain.training import nonfinite
from zerotrain.training.hooks import Hooks, Run
from zerotrain.training.job import Job, build_seeded
from zerotrain.training.sparsity import Sparsity
from zerotrain.verify import switches, trace


def record(folder: Path, steps: int, config: Config) -> None:
    hooks = Hooks([build_seeded(config, spec, f"hooks[{i}]") for i, spec in enumerate(config.hooks)])
    job = Job(config)
    state, run = job.engine.state, Run(job, folder / "run")
    run.work_dir.mkdir(exist_ok=True)
    with contextlib.closing(job.engine), job.batches() as batches, guard.plainly():
        if config.sparsity:
            Sparsity(config.sparsity, state, config.train.seed, pretrained=False).before_train()
        _save(folder, "start", trace.Start(state.read(), state.read(MASK), torch.get_num_threads()))
        result = None
        for step, micro_batches in enumerate(itertools.islice(batches, steps)):
            event = ("after_step", run, result) if step else ("before_train", run)
            result = _step(job, micro_batches, _call_hooks(job, hooks, event), folder)


def _call_hooks(job: Job, hooks: Hooks, event: tuple[Any, ...]) -> tuple[switches.Switches, trace.Tensors]:
    """What they switched, and the weights and buffers that they left."""
    switched: switches.Switches = {}
    if not hooks.listen_to(event[0]):
        return switched, {}
    with switches.noting(job.engine.model, switched):
        hooks.call(*event)
    guard.agree(may_stop=False)
    return switched, job.engine.state.read()


def _step(
    job: Job, micro_batches: list[MicroBatch], by_hooks: tuple[switches.Switches, trace.Tensors], folder: Path
) -> StepResult:
    engine, step, phases, gradients = job.engine, job.progress.step, [], {}

    def after(phase: str) -> None:
        phases.append(phase)
        if phase == "backward" and phases.count(phase) == len(micro_batches):
            gradients.update(engine.read_gradients())

    scheduled = job.schedule.rates(engine.updates), job.schedule.momentum(engine.updates)
    outcome = job.step(micro_batches, after)
    result = outcome.result
    if not result.applied:
        raise TrainingError(nonfinite.explain(job.progress.step, outcome, micro_batches))
    found = trace.StepTrace(*by_hooks, result.loss, result.grad_norm, *scheduled, gradients, engine.state.read())
    _save(folder, str(step), found)
    return result


def _save(folder: Path, name: str, part: trace.Start | trace.StepTrace) -> None:
    if ranks.rank() == 0:
        trace.save(folder, name, part)
