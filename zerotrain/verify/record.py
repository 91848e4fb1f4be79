"""Runs the trainer's own step, hooks and evaluation on the ranks, and records them.

The steps lie on both sides of the end of the first epoch, and an evaluation comes between the halves.
"""

import contextlib
import itertools
from pathlib import Path
from typing import Any

import torch

from zerotrain.config.schema import Config
from zerotrain.data.fetcher import MicroBatch
from zerotrain.engine.state.state import MASK
from zerotrain.errors import InputError, TrainingError
from zerotrain.runtime import seeds
from zerotrain.runtime.faults import guard
from zerotrain.runtime.mesh import ranks
from zerotrain.torch_internals import eager_random_numbers
from zerotrain.training.evaluation.evaluator import Evaluator
from zerotrain.training.hooks import Hooks, Run
from zerotrain.training.job.building import build_seeded
from zerotrain.training.job.job import Job
from zerotrain.training.run import nonfinite
from zerotrain.training.run.sparsity import Sparsity
from zerotrain.verify import trace


def record(folder: Path, steps: int, config: Config) -> None:
    hooks = Hooks([build_seeded(config, spec, f"hooks[{i}]") for i, spec in enumerate(config.hooks)])
    evaluator, remarks = _evaluator(config)
    job = Job(config)
    engine = job.engine
    run = Run(job, folder / "run")
    half = (min(steps, job.total_steps) + 1) // 2
    run.work_dir.mkdir(exist_ok=True)
    if job.source.length:
        steps_per_epoch = -(-job.source.length // job.batch_size)
        job.progress.position = max(0, steps_per_epoch - half) * job.batch_size
    # Compiled code would otherwise draw its own dropout masks.
    with contextlib.closing(engine), job.batches() as batches, guard.unwrapping_halts(), eager_random_numbers():
        if config.sparsity:
            Sparsity(config.sparsity, engine.state, config.train.seed, pretrained=False).before_train()
        _save(folder, "start", _start(job, remarks))
        _call(hooks, "before_train", run)
        for step, micro_batches in enumerate(itertools.islice(batches, steps)):
            if step == half and evaluator:
                evaluator.sets[0].records(engine, evaluator.sets[0].batch_size * ranks.size())
            elif step == half:
                engine.infer(lambda: None)
            _save(folder, str(step), _step(job, micro_batches, hooks, run))


def _evaluator(config: Config) -> tuple[Evaluator | None, list[str]]:
    if config.data.val is None:
        return None, []
    try:
        return Evaluator(config), []
    except InputError as error:
        return None, [f"The evaluation was left out. {error}"]


def _start(job: Job, remarks: list[str]) -> trace.Start:
    return trace.Start(
        state=job.engine.state_dict(),
        masks=job.engine.state.read(MASK),
        threads=torch.get_num_threads(),
        position=job.progress.position,
        total_steps=job.total_steps,
        remarks=remarks,
    )


def _call(hooks: Hooks, event: str, run: Run, *details: Any) -> None:
    seeds.seed_all(run.step)
    hooks.call(event, run, *details)
    guard.agree(may_stop=False)


def _step(job: Job, micro_batches: list[MicroBatch], hooks: Hooks, run: Run) -> trace.StepTrace:
    engine = job.engine
    phases = []
    gradients = {}

    def after(phase: str) -> None:
        phases.append(phase)
        if phase == "backward" and phases.count(phase) == len(micro_batches):
            gradients.update(engine.read_gradients())

    rates = job.schedule.rates(engine.updates)
    momentum = job.schedule.momentum(engine.updates)
    outcome = job.step(micro_batches, after)
    result = outcome.result
    if not result.applied:
        raise TrainingError(nonfinite.explain(job.progress.step, outcome, micro_batches))
    _call(hooks, "after_step", run, result)
    return trace.StepTrace(
        result.loss, result.grad_norm, rates, momentum, gradients, engine.state_dict(), engine.last_totals
    )


def _save(folder: Path, name: str, part: trace.Start | trace.StepTrace) -> None:
    if ranks.rank() == 0:
        trace.save(folder, name, part)
