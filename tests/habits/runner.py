"""Trains the habits on real ranks, many in one launch, through the trainer's step, hooks and evaluation.

python -m tests.habits.runner deepspeed 2 OUT 3:MomentumTeacher 2:Lazy
"""

import argparse
import contextlib
import functools
import gc
import itertools
import sys
import traceback
from pathlib import Path

import torch
from torch._dynamo.utils import counters

from tests.habits.loops import LOOPS, MISTAKES
from tests.habits.models import BATCH, HABITS, Samples
from tests.habits.refused import REFUSED
from zerotrain.config.read.resolving import check_config, override
from zerotrain.errors import InputError
from zerotrain.runtime.faults import guard
from zerotrain.runtime.mesh import ranks
from zerotrain.session import run_on_new_ranks
from zerotrain.training.evaluation.evaluator import Evaluator
from zerotrain.training.hooks import Hooks, Run
from zerotrain.training.job.job import Job
from zerotrain.training.job.progress import Progress

STEPS, EVALUATED_AT = 4, (0, 2)
SGD = dict(lr=0.1, momentum=0.9, weight_decay=0.01)
EVERY = HABITS | REFUSED


class ModelsOwnHook:
    def after_step(self, run, result):
        getattr(run.engine.model, "after_step", bool)(run.rank == 0)


def values_of(name, **engine):
    samples = dict(type="tests.habits.models:Samples")
    values = dict(
        model=dict(type=f"{EVERY[name].__module__}:{name}"),
        data=dict(train=samples, val=samples, batch_size=BATCH, shuffle=False),
        optimizer=dict(type="sgd", **SGD),
        engine=dict(units=["*"], timeout=60) | engine,
        train=dict(steps=STEPS, tensorboard=False),
        hooks=[dict(type=f"{__spec__.name}:ModelsOwnHook")],
    )
    return override(values, dict(getattr(EVERY[name], "settings", ())))


def train(config, result, first, last, folder):
    job = Job(config, Progress(first, first * BATCH, samples=len(Samples())) if first else None, blank=bool(first))
    hooks, evaluator = Hooks([ModelsOwnHook()]), Evaluator(config)
    with contextlib.closing(job.engine) as engine, job.batches() as batches, guard.unwrapping_halts():
        if first:
            engine.load(folder)
        for micro_batches in itertools.islice(batches, last - first):
            if job.progress.step in EVALUATED_AT and not isinstance(engine.model, REFUSED["Reversible"]):
                result["scores"].append(evaluator.run(engine)["loss"])
            step = job.step(micro_batches).result
            hooks.call("after_step", Run(job, folder), step)
            guard.agree()
            result["losses"].append(step.loss)
        if last < STEPS:
            engine.save(folder)
        result |= dict(notes=engine.notes, states=ranks.all_gather_object(engine.state_dict()))


def run_loop(loop, backend, zero, folder):
    try:
        return dict(found=ranks.all_gather_object(loop.wrapped(dict(backend=backend, zero=zero), folder)))
    except InputError as error:
        return dict(errors=ranks.all_gather_object(str(error)))
    except Exception:
        return dict(crash=traceback.format_exc())


def run_case(backend, out, word):
    zero, name, *how = word.split(":")
    if "loop" in how:
        return run_loop((LOOPS | MISTAKES)[name](), backend, int(zero), out / word)
    precision = dict(precision="bf16", half_weights=True) if "half" in how else {}
    config, result = check_config(values_of(name, backend=backend, zero=int(zero), **precision)), {}
    result |= dict(losses=[], scores=[])
    torch.compiler.reset()
    counters.clear()
    # The same graphs, without the minutes that the C++ compiler takes.
    torch.compiler.set_stance("default", force_backend=None if "inductor" in how else "aot_eager")
    try:
        for first, last in itertools.pairwise([0, *[2] * getattr(EVERY[name], "resumes", False), STEPS]):
            train(config, result, first, last, out / word)
    except InputError as error:
        return dict(errors=ranks.all_gather_object(str(error)))
    except Exception:
        # These models fail alike on all ranks, so the launch can go on.
        return dict(crash=traceback.format_exc())
    return result | dict(graphs=counters["stats"]["unique_graphs"], breaks=len(counters["graph_break"]))


def run_cases(arguments, _config):
    gc.freeze()
    results = {word: run_case(arguments.backend, arguments.out, word) for word in arguments.cases}
    if ranks.rank() == 0:
        torch.save(results, arguments.out / "results.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("backend")
    parser.add_argument("ranks", type=int)
    parser.add_argument("out", type=Path)
    parser.add_argument("cases", nargs="+", metavar="ZERO:HABIT[:half|:inductor|:loop]")
    given = parser.parse_args()
    launch = check_config(values_of("Base", backend=given.backend))
    sys.exit(run_on_new_ranks(functools.partial(run_cases, given), launch, given.ranks))
