import functools
import sys

import pytest

from tests.launch import finish, start
from tests.zoo import libraries, outcomes


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    """`launch(backend, *words)` runs the runner once, and gives a function from a name and a stage to the outcome."""
    if libraries.ABSENT:
        pytest.skip(libraries.ABSENT)

    @functools.cache
    def launched(backend, *words):
        out = tmp_path_factory.mktemp(f"zoo-{backend}")
        # The runner ends a trial that hangs.
        done = finish(start(sys.executable, "-m", "tests.zoo.runner", backend, out, *words), timeout=None)

        def outcome(name, zero):
            assert outcomes.path(out, name, zero).exists(), f"the launch did not get this far:\n{done.stderr}"
            return outcomes.read(out, name, zero)

        return outcome

    return launched


@pytest.fixture
def outcome(request, launch, backend, name, zero):
    """One launch runs all of a backend's selected architectures."""
    selected = [item.callspec.params for item in request.session.items if "outcome" in item.fixturenames]
    return launch(backend, *dict.fromkeys(one["name"] for one in selected if one["backend"] == backend))(name, zero)
