"""For tests that launch the simulator."""

import sys

import pytest

from tests.launch import run
from tests.simulated_gpu import library

needs_simulator = pytest.mark.skipif(library.obstacle() is not None, reason=str(library.obstacle()))


def simulated(gpus, *words, **settings):
    """Run `python WORDS` on simulated GPUs. It must succeed with no hazard, or with `ok=False` fail."""
    return run(sys.executable, "-m", "tests.simulated_gpu", "--gpus", gpus, *words, **settings)
