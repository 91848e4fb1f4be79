import functools
import sys

import pytest

from tests.launch import finish, start
from tests.zoo import libraries, outcomes


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    """`launch(backends, *words)` runs the runner once, and gives a function that reads an outcome."""
    if libraries.ABSENT:
        pytest.skip(libraries.ABSENT)

    @functools.cache
    def launched(backends, *words):
        out = tmp_path_factory.mktemp("zoo")
        # The runner ends a trial that hangs.
        done = finish(start(sys.executable, "-m", "tests.zoo.runner", backends, out, *words), timeout=None)

        def outcome(backend, name, zero):
            assert outcomes.path(out / backend, name, zero).exists(), f"the runner ended early:\n{done.stderr}"
            return outcomes.read(out / backend, name, zero)

        return outcome

    return launched


@pytest.fixture
def outcome(request, launch, backend, name, zero):
    """The first test runs the selected architectures on the selected backends."""
    selected = [item.callspec.params for item in request.session.items if "outcome" in item.fixturenames]
    backends, names = (dict.fromkeys(one[key] for one in selected) for key in ("backend", "name"))
    return launch(",".join(backends), *names)(backend, name, zero)
