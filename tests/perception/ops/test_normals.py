import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zerotrain.perception.ops.normals import scrambled_normals, surface_normals


def rays(beams, azimuths):
    elevation, azimuth = np.meshgrid(np.radians(np.linspace(-24, -4, beams)), np.radians(azimuths))
    flat = np.cos(elevation)
    return np.stack([flat * np.cos(azimuth), flat * np.sin(azimuth), np.sin(elevation)], -1).reshape(-1, 3)


@settings(max_examples=8)
@given(st.floats(-180, 180), st.floats(0, 90), st.sampled_from([12, 64]))
def test_a_plane_gets_its_own_normal_facing_the_sensor_even_with_holes(bearing, tilt, beams):
    directions = rays(beams, bearing + np.linspace(-30, 30, 60))
    bearing, tilt = np.radians([bearing, tilt])
    normal = np.array([-np.cos(bearing) * np.sin(tilt), -np.sin(bearing) * np.sin(tilt), np.cos(tilt)])
    points = directions * (-2 / (directions @ normal))[:, None]
    normals = surface_normals(points)
    found = normals[normals.any(1)]
    assert len(found) > 0.97 * len(points)
    np.testing.assert_allclose(found, np.broadcast_to(normal, found.shape), atol=1e-5)


def test_an_edge_does_not_bend_the_normals_beside_it():
    directions = rays(40, np.arange(-19.8, 20, 0.4))
    depth = np.where(directions[:, 1] > 0, 5, 20)
    normals = surface_normals(directions * (depth / directions[:, 0])[:, None])
    np.testing.assert_allclose(normals, np.broadcast_to([-1, 0, 0], normals.shape), atol=1e-5)


@pytest.mark.parametrize("points", [np.zeros((0, 3)), np.zeros((3, 3)), np.array([[3e38, 3e38, 0], [-1, 0, 0]])])
def test_points_without_neighbours_get_zero(points):
    np.testing.assert_array_equal(surface_normals(points.astype(np.float32)), np.zeros_like(points))


def test_a_real_road_faces_up(samples):
    sequence = samples("semantickitti") / "sequences/00"
    points = np.fromfile(sequence / "velodyne/000000.bin", np.float32).reshape(-1, 4)
    road = np.fromfile(sequence / "labels/000000.label", np.uint32) == 40
    upness = surface_normals(points[:, :3])[road, 2]
    assert np.mean(upness > np.cos(np.radians(20))) > 0.9


def test_scrambled_normals_read_four_numbers_a_pixel_as_three():
    rng = np.random.default_rng(0)
    # A point in the middle of each pixel, and then a farther one, which the image hides.
    rows, columns = np.indices((64, 900)).reshape(2, -1)
    elevation = np.radians(3 - (rows + 0.5) * 28 / 64)
    azimuth = np.radians(180 - (columns + 0.5) * 0.4)
    flat = np.cos(elevation)
    points = np.stack([flat * np.cos(azimuth), flat * np.sin(azimuth), np.sin(elevation)], 1)
    points *= rng.uniform(3, 40, (len(points), 1))
    present = rng.random(len(points)) < 0.8
    memory = np.where(present[:, None], np.column_stack([points, np.ones(len(points))]), -1).ravel()
    normals = np.zeros((len(points), 3))
    near, hidden = np.split(scrambled_normals(np.vstack([points[present], 2 * points[present]])), 2)
    normals[present] = near
    np.testing.assert_array_equal(near, hidden)
    assert not normals[rows == 63].any()
    for pixel in np.flatnonzero(present & (rows < 63) & ((columns == 899) | (rng.random(len(points)) < 0.01))):
        right = pixel + 1 - 900 * (columns[pixel] == 899)
        here, beside, below = (memory[3 * index : 3 * index + 3] for index in (pixel, right, pixel + 900))
        expected = np.cross(below - here, beside - here)
        np.testing.assert_allclose(normals[pixel], expected / (np.linalg.norm(expected) or 1), atol=1e-3)


def test_a_sixth_of_a_real_roads_scrambled_normals_are_upright(samples):
    sequence = samples("semantickitti") / "sequences/00"
    points = np.fromfile(sequence / "velodyne/000000.bin", np.float32).reshape(-1, 4)
    road = np.fromfile(sequence / "labels/000000.label", np.uint32) == 40
    assert np.mean(np.abs(scrambled_normals(points[:, :3])[road, 2]) > 0.9) == pytest.approx(0.17, abs=0.01)
