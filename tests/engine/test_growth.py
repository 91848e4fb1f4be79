"""Ten times the tensors must not cost much more than ten times the work. Calls are counted, since times vary."""

import functools

import pytest

from tests.engine.models import count_calls
from zerotrain.engine.backends.support import BACKENDS


@pytest.mark.parametrize("backend", [pytest.param(b, marks=[pytest.mark.slow] * (b != "torch")) for b in BACKENDS])
def test_calls_grow_with_the_number_of_tensors_and_no_faster(project, backend):
    def calls(tensors):
        project.configure({"model": dict(type="tests.engine.models:Chain", tensors=tensors), "engine.units": None})
        note, flags = project.folder / "calls", ["--backend", backend, "--zero", 3, "--steps", 2]
        project.train(*flags, into=f"run{tensors}", prepare=functools.partial(count_calls, note))
        return int(note.read_text())

    fixed, few, many = map(calls, (2, 120, 1200))
    assert 0 < many - fixed < 12 * (few - fixed)
