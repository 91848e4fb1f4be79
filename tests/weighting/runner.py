"""Takes split steps on real ranks, many cases in one launch.

python -m tests.weighting.runner 2 OUT deepspeed:3:2:OneTotal torch:0:1:3dssd
"""

import contextlib
import functools
import gc
import importlib
import itertools
import sys
from pathlib import Path

import torch

from tests.weighting import recipes
from tests.weighting.models import BATCH, MODELS, STEPS, Samples
from zerotrain import InputError, wrap
from zerotrain.config.read.resolving import check_config, override
from zerotrain.engine.backends import support
from zerotrain.runtime.faults import guard
from zerotrain.runtime.mesh import ranks
from zerotrain.session import run_on_new_ranks
from zerotrain.training.evaluation.evaluator import Evaluator
from zerotrain.training.job.job import Job
from zerotrain.training.writers.meters import Meters

SGD = dict(type="sgd", lr=0.1, momentum=0.0, weight_decay=0.0)


def values_of(name, **engine):
    samples = dict(type="tests.weighting.models:Samples")
    values = dict(
        model=dict(type=f"tests.weighting.models:{name}"),
        data=dict(train=samples, val=samples, batch_size=BATCH, shuffle=False),
        optimizer=SGD,
        engine=dict(units=["*"], timeout=60) | engine,
        train=dict(steps=STEPS, tensorboard=False),
    )
    return override(values, getattr(MODELS[name], "settings", {}))


def by_the_trainer(name, engine):
    config = check_config(values_of(name, **engine))
    job, meters = Job(config), Meters()
    with contextlib.closing(job.engine), job.batches() as batches, guard.unwrapping_halts():
        first = job.engine.state_dict()
        try:
            for micro_batches in batches:
                outcome = job.step(micro_batches)
                meters.add(dict(loss=outcome.result.loss), outcome, 0.0, 0.0)
        except InputError as error:
            unchanged = all(map(torch.equal, first.values(), job.engine.state_dict().values()))
            return dict(errors=ranks.all_gather_object(str(error)), unchanged=unchanged)
        result = dict(weights=job.engine.state_dict(), records=meters.collect())
        return result | dict(scores=Evaluator(config).run(job.engine), calls=getattr(job.engine.model, "calls", None))


def in_an_own_loop(name, engine):
    torch.manual_seed(0)
    samples, size = Samples(), BATCH // ranks.size() // engine["accumulate"]
    with contextlib.closing(wrap(MODELS[name](), engine=engine, optimizer=SGD)) as wrapped:
        losses = []
        for step in range(STEPS):
            for i in range(engine["accumulate"]):
                first = step * BATCH + (i * ranks.size() + ranks.rank()) * size
                wrapped.forward(torch.utils.data.default_collate(samples[first : first + size]))
                wrapped.backward()
            losses.append(wrapped.step().loss)
        return dict(weights=wrapped.state_dict(), records=[dict(loss=loss) for loss in losses])


def first_gradient(name, engine):
    job, gradients = Job(recipes.config_of(name, **engine)), {}

    def after(phase):
        if phase == "backward":
            gradients.update(job.engine.read_gradients())

    with contextlib.closing(job.engine), job.batches() as batches:
        (micro_batches,) = itertools.islice(batches, 1)
        return dict(loss=job.step(micro_batches, after).result.loss, gradients=gradients)


def run_case(word):
    backend, zero, accumulate, name, *how = word.split(":")
    engine = dict(backend=backend, zero=int(zero), accumulate=int(accumulate))
    if name not in MODELS:
        return first_gradient(name, engine)
    try:
        return in_an_own_loop(name, engine) if how else by_the_trainer(name, engine)
    except InputError as error:
        return dict(errors=ranks.all_gather_object(str(error)), unchanged=True)


def run_cases(out, words, _config):
    results = {}
    for word in words:
        gc.freeze()
        try:
            results[word] = run_case(word)
        except Exception as error:
            error.add_note(f"in the case {word}")
            raise
    if ranks.rank() == 0:
        torch.save(results, out / "results.pt")


if __name__ == "__main__":
    count, out, *words = sys.argv[1:]
    for backend in {word.partition(":")[0] for word in words}:
        importlib.import_module(support.adapter_module(backend))
    launch = check_config(values_of("Norms", backend="torch"))
    sys.exit(run_on_new_ranks(functools.partial(run_cases, Path(out), words), launch, int(count)))
