import functools
import sys

import pytest
import torch

from tests.contract.cases import SIMULATED, is_slow
from tests.launch import GPUS, WITH_GPUS, run
from tests.simulated_gpu.support import simulated

_BACKEND_BEFORE = {"deepspeed": "torch", "colossalai": "deepspeed", "torch": "colossalai"}


def _needed_by(backend, ranks, zero, name):
    """The run itself, and any that it resumes or is compared with."""
    yield backend, ranks, zero, name
    if ranks == "moved":
        yield _BACKEND_BEFORE[backend], 2, (zero - 1) % 4, name
    if name == "noisy_recomputed":
        yield backend, ranks, zero, "noisy"
    if name == "own_checkpointing":
        yield "torch", ranks, 0, name


@pytest.fixture(scope="session")
def launched(request, tmp_path_factory):
    """`launched(backend, ranks, zero, name)` is a case's result. One launch runs the selected quick or slow cases.

    `ranks` is a number of CPU ranks, "gpu" for one or two GPUs, a key of SIMULATED, or "moved".
    """
    selected = [item.callspec.params for item in request.session.items if "launched" in item.fixturenames]
    runs = dict.fromkeys(needed for parameters in selected for needed in _needed_by(**parameters))

    @functools.cache
    def launch(backend, ranks, slow):
        out = tmp_path_factory.mktemp("contract")
        count, variables = (min(GPUS, 2), WITH_GPUS) if ranks == "gpu" else (SIMULATED.get(ranks, ranks), {})
        words = sorted(f"{z}:{n}" for b, r, z, n in runs if (b, r, is_slow(n, r)) == (backend, ranks, slow))
        if ranks == "moved":
            count, words = 3, [*words, "--moved-from", launch(_BACKEND_BEFORE[backend], 2, False)[0]]
        python = functools.partial(simulated, count) if ranks in SIMULATED else functools.partial(run, sys.executable)
        try:
            python("-m", "tests.contract.runner", backend, count, out, *words, env=variables)
        except Exception as error:
            return out, error
        return out, torch.load(out / "results.pt")

    def result(backend, ranks, zero, name):
        if isinstance(found := launch(backend, ranks, is_slow(name, ranks))[1], Exception):
            raise found
        if isinstance(found[zero, name], str):
            pytest.fail(found[zero, name], pytrace=False)
        return found[zero, name]

    return result
