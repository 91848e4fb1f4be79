"""The densities. The contract suite has the masks themselves."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zerotrain.errors import InputError
from zerotrain.training.run.sparsity import blocks_of, erk_densities


def test_erk_on_a_worked_example():
    # 110 of 220 weights live. 2x10 would want over 1, so it is dense, and the two 10x10 share the other 90.
    assert erk_densities([(10, 10), (10, 10), (2, 10)], 0.5) == pytest.approx([0.45, 0.45, 1.0])


@given(st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=4), min_size=1, max_size=6), st.floats(0.01, 0.99))
def test_erk_keeps_the_overall_density(shapes, density):
    densities, sizes = erk_densities(shapes, density), [math.prod(shape) for shape in shapes]
    assert all(0 < value <= 1 for value in densities)
    assert sum(d * n for d, n in zip(densities, sizes, strict=True)) == pytest.approx(density * sum(sizes))


def test_spatial_groups_must_tile_the_kernel():
    assert len(blocks_of("kernel", (9, 9, 9, 4, 4), [[0, 3, 6, 9]] * 3)) == 27
    with pytest.raises(InputError, match=r"group_splits\[0\].*kernel"):
        blocks_of("kernel", (7, 7), [[0, 3, 6, 9]])
