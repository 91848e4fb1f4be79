import functools
import sys

import pytest
import torch

from tests.contract.cases import CASES, SIMULATED, is_slow, runs_on
from tests.launch import GPUS, WITH_GPUS, run
from tests.simulated_gpu.support import simulated


@pytest.fixture(scope="session")
def launched(tmp_path_factory):
    """`launched(backend, ranks, zero, name)` is a case's result. One launch runs all quick cases, or all slow ones.

    `ranks` is a number of CPU ranks, "gpu" for one or two GPUs, or a key of SIMULATED.
    """

    @functools.cache
    def launch(backend, ranks, slow):
        out = tmp_path_factory.mktemp("contract") / "results.pt"
        count, variables = (min(GPUS, 2), WITH_GPUS) if ranks == "gpu" else (SIMULATED.get(ranks, ranks), {})
        names = [name for name in CASES if runs_on(name, ranks) and is_slow(name, ranks) == slow]
        python = functools.partial(simulated, count) if ranks in SIMULATED else functools.partial(run, sys.executable)
        try:
            python("-m", "tests.contract.runner", backend, count, out, *names, env=variables)
        except Exception as error:
            return error
        return torch.load(out)

    def result(backend, ranks, zero, name):
        if isinstance(found := launch(backend, ranks, is_slow(name, ranks)), Exception):
            raise found
        if isinstance(found[zero, name], str):
            pytest.fail(found[zero, name], pytrace=False)
        return found[zero, name]

    return result
