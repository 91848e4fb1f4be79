"""Runs many cases on real ranks in one launch: python -m tests.contract.runner BACKEND RANKS OUT CASE..."""

import contextlib
import functools
import sys
import traceback

import torch

from tests.contract.cases import values_of
from zerotrain.config.resolving import check_config
from zerotrain.engines import support
from zerotrain.runtime import ranks
from zerotrain.session import run_on_new_ranks
from zerotrain.training.evaluation import Evaluator
from zerotrain.training.hooks import Run
from zerotrain.training.job import Job
from zerotrain.training.sparsity import Sparsity


def working_weights(engine, names):
    """What the model itself computes with."""
    return engine.infer(lambda: {name: dict(engine.model.named_parameters())[name].float().cpu() + 0 for name in names})


def run_case(config):
    job = Job(config)
    engine, state = job.engine, job.engine.state
    with contextlib.closing(engine), job.batches() as batches:
        result = dict(first=state.read(), steps=[], run=engine.describe(), dead_weights=0.0)
        evaluator = config.data.val and Evaluator(config)
        if sparsity := config.sparsity and Sparsity(config.sparsity, state, config.train.seed, pretrained=False):
            sparsity.before_train()
        for micro_batches in batches:
            outcome = job.step(micro_batches)
            step = outcome.result
            entries = {key: float(value) for key, value in outcome.losses[0].entries.items()}
            result["steps"].append(
                dict(loss=step.loss, norm=step.grad_norm, lr=outcome.lr, applied=step.applied, entries=entries)
                | dict(scale=engine.loss_scale.value, nonfinite=step.nonfinite_parameters)
            )
            if sparsity:
                sparsity.after_step(Run(job, None), step)
                masks = result["masks"] = state.read("mask")
                for weights in (state.read(), working_weights(engine, masks)):
                    result["dead_weights"] += sum(float(weights[n][~mask].abs().sum()) for n, mask in masks.items())
            if evaluator and job.progress.step in (1, job.total_steps):
                result["scores"] = evaluator.run(engine)
        engine.equalise_buffers()
        result["moments_are_finite"] = all(m.isfinite().all() for k in state.moments for m in state.read(k).values())
        result["weights_by_rank"] = ranks.all_gather_object(state.read())
    return result


def run_cases(names, out, launched):
    results = {}
    for zero in support.STAGES:
        for name in names:
            config = check_config(values_of(name, backend=launched.engine.backend, zero=zero))
            if not support.refusal(config.engine, config.optimizer):
                try:
                    results[zero, name] = run_case(config)
                except Exception as error:
                    error.add_note(f"in the case {name} at zero={zero}")
                    # Other ranks would be left waiting. A single one can go on to the next case.
                    if ranks.size() > 1:
                        raise
                    results[zero, name] = traceback.format_exc()
    if ranks.rank() == 0:
        torch.save(results, out)


if __name__ == "__main__":
    backend, count, out, *names = sys.argv[1:]
    config = check_config(values_of("adamw", backend=backend, timeout=120))
    sys.exit(run_on_new_ranks(functools.partial(run_cases, names, out), config, int(count)))
