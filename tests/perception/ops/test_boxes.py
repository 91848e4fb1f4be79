import math

import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st
from shapely import affinity

from zerotrain.perception.ops.box_overlap import bev_iou, iou_3d, nms
from zerotrain.perception.ops.boxes import box_corners, points_in_boxes

seeds = st.integers(0, 2**16)


def random_boxes(seed, count):
    return np.random.default_rng(seed).uniform([60, -3, -1, 0.3, 0.3, 0.5, -7], [66, 3, 1, 5, 3, 2, 7], (count, 7))


def footprint(box):
    x, y, _, length, width, _, yaw = box
    upright = shapely.box(-length / 2, -width / 2, length / 2, width / 2)
    return affinity.translate(affinity.rotate(upright, yaw, use_radians=True), x, y)


def shapely_iou(a, b):
    return footprint(a).intersection(footprint(b)).area / footprint(a).union(footprint(b)).area


@given(seeds)
def test_iou_agrees_with_shapely(seed):
    first = random_boxes(seed, 4)
    second = random_boxes(seed + 1, 3)
    flat = bev_iou(first, second)
    solid = iou_3d(first, second)
    for i, a in enumerate(first):
        for j, b in enumerate(second):
            height = min(a[2] + a[5] / 2, b[2] + b[5] / 2) - max(a[2] - a[5] / 2, b[2] - b[5] / 2)
            shared = footprint(a).intersection(footprint(b)).area * max(height, 0)
            assert flat[i, j] == pytest.approx(shapely_iou(a, b), abs=1e-9)
            assert solid[i, j] == pytest.approx(shared / (a[3:6].prod() + b[3:6].prod() - shared), abs=1e-9)


@given(seeds, st.sampled_from([None, 0, math.pi / 2, math.pi / 4]))
def test_identical_touching_and_nested_boxes(seed, yaw):
    box = random_boxes(seed, 1)[0]
    box[6] = box[6] if yaw is None else yaw
    ahead = np.array([math.cos(box[6]), math.sin(box[6]), 0, 0, 0, 0, 0]) * box[3]
    left = np.array([-math.sin(box[6]), math.cos(box[6]), 0, 0, 0, 0, 0]) * box[4]
    half_turn = np.eye(7)[6] * math.pi
    cases = [
        (box, 1),
        (box + half_turn, 1),
        (box[[0, 1, 2, 4, 3, 5, 6]] + half_turn / 2, 1),
        (box + ahead, 0),
        (box + left, 0),
        (box + ahead + left, 0),
        (box + ahead / 2, 1 / 3),
        (box * [1, 1, 1, 0.5, 1, 1, 1], 1 / 2),
        (box * [1, 1, 1, 0, 0, 1, 1], 0),
    ]
    others, expected = zip(*cases, strict=True)
    np.testing.assert_allclose(bev_iou(box[None], np.array(others))[0], expected, atol=1e-9)
    np.testing.assert_allclose(iou_3d(np.array(others), box[None])[:, 0], expected, atol=1e-9)


@given(seeds, st.integers(0, 12), st.sampled_from([0.01, 0.1, 0.5]), st.integers(1, 8), st.integers(1, 3))
def test_nms_agrees_with_a_greedy_pass_on_shapely(seed, count, threshold, limit, classes):
    boxes = random_boxes(seed, count)
    scores = np.random.default_rng(seed).permutation(count)
    labels = torch.arange(count) % classes
    kept = []
    for i in np.argsort(-scores):
        if all(shapely_iou(boxes[i], boxes[j]) <= threshold for j in kept if labels[i] == labels[j]):
            kept.append(i)
    found = nms(torch.from_numpy(boxes), torch.from_numpy(scores), threshold, limit, labels if classes > 1 else None)
    assert found.tolist() == kept[:limit]


@given(seeds)
def test_points_and_corners_agree_with_shapely(seed):
    boxes = torch.from_numpy(random_boxes(seed, 3))
    points = random_boxes(seed + 1, 200)[:, :3]
    inside = points_in_boxes(torch.from_numpy(points), boxes).T
    for box, mask, corners in zip(boxes.numpy(), inside, box_corners(boxes), strict=True):
        level = abs(points[:, 2] - box[2]) <= box[5] / 2
        assert mask.tolist() == (shapely.contains_xy(footprint(box), *points[:, :2].T) & level).tolist()
        assert shapely.Polygon(corners[:4, :2].numpy()).hausdorff_distance(footprint(box)) < 1e-9
        assert corners[:, 2].tolist() == pytest.approx([box[2] - box[5] / 2] * 4 + [box[2] + box[5] / 2] * 4)
