import math

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from zerotrain.perception.datasets.coco import clip, signed_area
from zerotrain.recipes.e2ec.contours import align, gaussian_radius, key_vertices, make_targets

SEEDS = st.integers(0, 10_000)


def rectangle(left, top, right, bottom):
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], dtype=float)


def jagged_polygon(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(4, 20)
    points = rng.uniform(5, 60, count) * np.exp(2j * np.pi * (np.arange(count) + rng.random(count)) / count)
    return (np.stack([points.real, points.imag], axis=1) + rng.uniform(-30, 90, 2))[:: rng.choice([1, -1])]


@given(SEEDS)
def test_clipping_keeps_the_area_that_shapely_finds(seed):
    polygon = jagged_polygon(seed)
    clipped = clip(polygon, 64, 32)
    expected = shapely.Polygon(polygon).intersection(shapely.box(0, 0, 64, 32)).area
    assert abs(signed_area(clipped)) == pytest.approx(expected, abs=1e-8)
    assert ((clipped > -1e-9) & (clipped < np.array([64, 32]) + 1e-9)).all()


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("start", range(4))
def test_alignment_of_a_rectangle_whatever_its_vertex_order(start, step):
    contour = align(np.roll(rectangle(0, 0, 96, 32), start, axis=0)[::step])
    np.testing.assert_allclose(contour[::32], [[48, 32], [96, 16], [48, 0], [0, 16]], atol=0.11)
    np.testing.assert_allclose(contour[:25], [[48 + 2 * i, 32] for i in range(25)], atol=0.11)


@given(SEEDS)
def test_aligned_vertices_go_evenly_round_the_outline(seed):
    polygon = jagged_polygon(seed)
    ring = shapely.LinearRing(polygon)
    points = shapely.points(align(polygon))
    assert len(points) == 128
    assert shapely.distance(ring, points).max() < 1e-9
    laps = shapely.line_locate_point(ring, points, normalized=True) * (-1 if ring.is_ccw else 1)
    steps = ((np.roll(laps, -1) - laps + 1e-9) % 1).reshape(4, 32)
    assert steps.sum() == pytest.approx(max(1, round(steps.sum())), abs=1e-6)
    assert np.ptp(steps, axis=1).max() < 1e-9


def test_key_vertices_are_the_corners_that_stand_out_by_three_cells():
    def roof(rise):
        return align(np.array([[0, 0], [64, -rise], [128, 0], [128, 128], [0, 128]], dtype=float))

    low = roof(8)
    high = roof(20)
    assert (key_vertices(low).sum(), key_vertices(high).sum()) == (5, 6)
    assert np.abs(low[key_vertices(low), None] - rectangle(0, 0, 128, 128)).sum(axis=2).min(axis=0).max() < 3


@given(st.integers(1, 128), st.integers(1, 128))
def test_radius_is_the_least_of_centernets_three(width, height):
    total = width + height
    area = width * height
    quadratics = [(1, total, area * 0.3 / 1.7), (4, 2 * total, 0.3 * area), (2.8, -1.4 * total, -0.3 * area)]
    least = min((b + math.sqrt(b * b - 4 * a * c)) / 2 for a, b, c in quadratics)
    assert gaussian_radius(width - 0.5, height) == int(least)


def test_targets_keep_what_has_over_five_cells_on_the_canvas():
    parts = [
        rectangle(8, 4, 48, 26),
        rectangle(0, 0, 10, 8),
        rectangle(-50, 0, 2, 30),
        rectangle(70, 0, 99, 30),
        rectangle(61, -9, 99, 99),
    ]
    targets = make_targets(enumerate(parts), width=64, height=32)
    assert targets["labels"].tolist() == [0, 4]
    assert targets["cells"].tolist() == [[7, 4], [15, 4]]
    assert targets["radii"].tolist() == [2, 0]
    assert targets["contours"][1].amin(dim=0).tolist() == [61, 0]


@given(SEEDS)
def test_published_arcs_start_at_the_bottom_right_top_and_left_in_turn(seed):
    rng = np.random.default_rng(seed)
    # A horseshoe, whose box centre lies outside it.
    angles = rng.uniform(0, 2 * np.pi) + np.linspace(0, rng.uniform(3, 6), 9)
    arc = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    polygon = np.vstack([60 * arc, rng.uniform(20, 50) * arc[::-1]])
    contour = align(polygon)
    assert shapely.distance(shapely.LinearRing(polygon), shapely.points(contour)).max() < 1e-9
    rays = contour - (polygon.min(axis=0) + polygon.max(axis=0)) / 2
    cosines = rays / np.linalg.norm(rays, axis=1, keepdims=True) @ [[0, 1, 0, -1], [1, 0, -1, 0]]
    np.testing.assert_allclose(cosines[::32].diagonal(), cosines.max(axis=0), atol=0.01)


def test_a_published_contour_goes_round_again_where_the_directions_come_out_of_turn():
    # A ray from the box centre crosses this hook twice, and chance decides which crossing is the anchor.
    hook = np.array([[0, 0], [0, 100], [100, 100], [100, 40], [70, 40], [70, 80], [20, 80], [20, 0]], dtype=float)
    laps = set()
    for seed in range(40):
        polygon = hook + np.random.default_rng(seed).uniform(-4, 4, hook.shape)
        ring = shapely.LinearRing(polygon)
        along = shapely.line_locate_point(ring, shapely.points(align(polygon)), normalized=True)
        laps.add(round(((np.roll(along, -1) - along + 1e-9) % 1).sum(), 4))
    assert laps == {1, 2, 3}


def test_published_key_vertices_are_vertex_0_and_the_corners():
    targets = make_targets([(0, rectangle(0, 0, 128, 128))], 128, 128)
    assert targets["keys"][0].nonzero().ravel().tolist() == [0, 16, 48, 80, 112]
