"""CI runs at least one case of every slow test."""

import pytest


def in_ci(*values):
    """The case of a slow test that CI runs."""
    return pytest.param(*values, marks=pytest.mark.ci)


def never_in_ci(items):
    """The tests whose cases are all left to `make test-slow`. One that only a GPU can run is no slow test."""
    tests = {}
    for item in items:
        if not item.get_closest_marker("gpu"):
            is_run = item.get_closest_marker("ci") or not item.get_closest_marker("slow")
            tests.setdefault(item.nodeid.partition("[")[0], []).append(is_run)
    return [name for name, cases in tests.items() if not any(cases)]
