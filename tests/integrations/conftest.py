"""What the integrations' tests share."""

from pathlib import Path

import pytest

from tests.integrations import tiny_transformers
from zerotrain.engine.backends import support

MM = Path(__file__).parent / "mm_project"
ENGINES = [(backend, zero) for backend in support.BACKENDS for zero in support.STAGES if support.is_installed(backend)]
QUIET = ["--cfg-options", "train.tensorboard=False"]


def at_stage_3(backend):
    """The end of a command line. More of the config's keys may follow it."""
    return ["--backend", backend, "--zero", 3, *QUIET]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    pytest.importorskip("transformers")
    return tiny_transformers.write(tmp_path_factory.mktemp("tiny"))
