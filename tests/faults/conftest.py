import pytest

from tests.faults import faulty


@pytest.fixture
def fragile(project):
    """The faulty project. It evaluates every 3 of its 12 steps, and saves only at the end."""
    project.configure(faulty.config())
    return project
