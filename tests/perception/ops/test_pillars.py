import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from zerotrain.perception.ops.pillars import grid_shape, make_pillars


@given(st.integers(0, 2**16), st.integers(0, 150), st.integers(1, 4), st.none() | st.integers(1, 30))
def test_pillars_agree_with_a_pass_over_the_points(seed, size, slots, limit):
    points = torch.randint(-10, 20, (size, 4), generator=torch.Generator().manual_seed(seed)) / 8
    expected = {}
    for point in points.tolist():
        if 0 <= point[0] < 2 and -1 <= point[1] < 2 and -1 <= point[2] < 2:
            expected.setdefault((math.floor(point[0] * 2), math.floor(point[1] * 2 + 2)), []).append(point)
    cells = list(expected)[:limit]

    pillars = make_pillars(points, (0, -1, -1, 2, 2, 2), 0.5, slots, limit)

    assert pillars.most == len(expected)
    assert list(map(tuple, pillars.cells.tolist())) == cells
    assert pillars.counts.tolist() == [min(len(expected[cell]), slots) for cell in cells]
    assert pillars.points.tolist() == [(expected[cell] + [[0] * 4] * slots)[:slots] for cell in cells]


@given(st.integers(0, 2**16), st.lists(st.sampled_from([0, 1, 40]), min_size=1, max_size=4), st.integers(1, 12))
def test_clouds_laid_end_to_end_keep_their_own_pillars_and_limit(seed, sizes, limit):
    points = torch.randint(-4, 20, (sum(sizes), 4), generator=torch.Generator().manual_seed(seed)) / 8
    settings = (0, -1, -1, 2, 2, 2), 0.5, 2, limit
    pillars = make_pillars(points, *settings, sizes)
    alone = [make_pillars(cloud, *settings) for cloud in points.split(sizes)]
    assert pillars.clouds.tolist() == [index for index, each in enumerate(alone) for _ in each.cells]
    assert pillars.most == max(each.most for each in alone)
    for name in ("points", "counts", "cells"):
        assert torch.equal(getattr(pillars, name), torch.cat([getattr(each, name) for each in alone]))


def test_the_published_grid():
    assert grid_shape((0, -39.68, -3, 69.12, 39.68, 1), 0.16) == (432, 496)
