import functools
import sys

import pytest
import torch

from tests.launch import GPUS, WITH_GPUS, run


@pytest.fixture(scope="session")
def launched(tmp_path_factory):
    """`launched(backend, ranks)` is every case's result, by stage and name, from a single launch.

    `ranks` is a number of CPU ranks, or "gpu" for one or two GPUs.
    """

    @functools.cache
    def launch(backend, ranks):
        out = tmp_path_factory.mktemp("contract") / "results.pt"
        count, variables = (min(GPUS, 2), WITH_GPUS) if ranks == "gpu" else (ranks, {})
        try:
            run(sys.executable, "-m", "tests.contract.runner", backend, count, out, env=variables)
        except Exception as error:
            return error
        return torch.load(out)

    def results(backend, ranks):
        if isinstance(found := launch(backend, ranks), Exception):
            raise found
        return found

    return results
