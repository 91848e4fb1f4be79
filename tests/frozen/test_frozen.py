"""Frozen weights stay as they are stored on every engine, and the result is the plain loop's."""

import functools
import json

import pytest

from tests.frozen.cases import ANYWHERE, CASES
from tests.quick import quick_python
from tests.simulated_gpu.support import needs_simulator, simulated
from zerotrain.engine.backends.support import BACKENDS

pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")

# The simulator has neither the kernels of bitsandbytes nor the CPU's rounding under autocast.
ON_A_DEVICE = ["own_model", "half_weights", "in_files", "on_the_host", "unfrozen_later", "lora"]


def runs():
    """Each case runs at stage 3 on two ranks, and on each backend at another of the lower stages."""
    for turn, backend in enumerate(BACKENDS):
        for name in CASES:
            yield pytest.param(backend, 2, name, 3)
            yield pytest.param(backend, 3, name, 3, marks=pytest.mark.slow)
        for place, name in enumerate(case.__name__ for case in ANYWHERE):
            for zero in range(3):
                yield pytest.param(backend, 2, name, zero, marks=[pytest.mark.slow] * (zero != (turn + place) % 3))
        for name in ON_A_DEVICE:
            in_ci = [pytest.mark.ci] * (backend == "colossalai")
            yield pytest.param(backend, "simulated", name, 3, marks=[pytest.mark.slow, needs_simulator, *in_ci])


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    """One launch runs all the selected cases of a backend."""
    folder = tmp_path_factory.mktemp("frozen")
    quick_python("-m", "tests.frozen.bases", folder)
    selected = [item.callspec.params for item in request.session.items if "failures" in item.fixturenames]

    @functools.cache
    def launch(backend, ranks):
        own = [run for run in selected if (run["backend"], run["ranks"]) == (backend, ranks)]
        out = folder / f"{backend}_{ranks}"
        count = 2 if ranks == "simulated" else ranks
        python = functools.partial(simulated, count) if ranks == "simulated" else quick_python
        python("-m", "tests.frozen.cases", backend, count, out, *(f"{run['name']}:{run['zero']}" for run in own))
        return [json.loads((out / f"{rank}.json").read_text()) for rank in range(count)]

    return launch


@pytest.mark.parametrize(("backend", "ranks", "name", "zero"), list(runs()))
def test_the_result_is_the_plain_loops(failures, backend, ranks, name, zero):
    for of_rank in failures(backend, ranks):
        failure = of_rank[f"{name}:{zero}"]
        assert failure is None, failure
