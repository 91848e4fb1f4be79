import math

import pytest
import torch

from zerotrain.recipes.e2ec.model import dynamic_matching_loss, focal_loss, heat_targets


def smooth_l1(point, target):
    return sum(gap**2 / 2 if gap < 1 else gap - 0.5 for gap in (abs(a - b) for a, b in zip(point, target, strict=True)))


def slow_matching_loss(before, after, targets, keys):
    """The published loss for one image: (a + b) / 2."""
    to_outline = []
    to_keys = []
    for old, new, target, marks in zip(before.tolist(), after.tolist(), targets.tolist(), keys.tolist(), strict=True):
        outline = [
            [a + (b - a) * step / 10 for a, b in zip(start, end, strict=True)]
            for start, end in zip(target, target[1:] + target[:1], strict=True)
            for step in range(10)
        ]
        for vertex, moved in zip(old, new, strict=True):
            to_outline.append(smooth_l1(moved, min((math.dist(vertex, point), point) for point in outline)[1]) / 2)
        for key in (point for point, mark in zip(target, marks, strict=True) if mark):
            to_keys.append(smooth_l1(min((math.dist(key, a), b) for a, b in zip(old, new, strict=True))[1], key))
    return (sum(to_outline) / len(to_outline) + sum(to_keys) / (2 * len(to_keys) + 1)) / 2


def test_dynamic_matching_equals_the_slow_version_image_by_image():
    torch.manual_seed(0)
    before = 5 * torch.randn(3, 6, 2)
    after = 5 * torch.randn(3, 6, 2)
    targets = 5 * torch.randn(3, 8, 2)
    inputs = (before.requires_grad_(), after.requires_grad_(), targets, torch.rand(3, 8) < 0.5)
    loss = dynamic_matching_loss(*inputs, images=torch.tensor([0, 0, 2]))
    first, second = (slow_matching_loss(*(value[rows] for value in inputs)) for rows in (slice(2), slice(2, 3)))
    assert loss.item() == pytest.approx(2 * first + second, rel=1e-5)
    loss.backward()
    assert before.grad is None


def test_heat_targets_take_the_larger_gaussian_and_end_at_the_radius():
    objects = [(1, 0, (1, 2), 2), (1, 0, (4, 2), 1), (0, 1, (6, 0), 0)]
    expected = torch.zeros(2, 2, 5, 7)
    for image, label, (x, y), radius in objects:
        for row in range(max(y - radius, 0), min(y + radius + 1, 5)):
            for column in range(max(x - radius, 0), min(x + radius + 1, 7)):
                value = math.exp(-((row - y) ** 2 + (column - x) ** 2) / (2 * ((2 * radius + 1) / 6) ** 2))
                expected[image, label, row, column] = max(value, expected[image, label, row, column])
    heat = heat_targets(expected.shape, *map(torch.tensor, zip(*objects, strict=True)))
    torch.testing.assert_close(heat, expected)
    assert (heat == 1).sum() == 3


def test_focal_loss_worked_example():
    probabilities = torch.tensor([0.8, 0.4, 0.1, 0.0])
    heat = torch.tensor([1, 0.5, 0, 1])
    terms = [
        0.2**2 * math.log(0.8),
        0.5**4 * 0.4**2 * math.log(0.6),
        0.1**2 * math.log(0.9),
        0.9999**2 * math.log(1e-4),
    ]
    assert focal_loss(probabilities.logit(), heat).item() == pytest.approx(-sum(terms), rel=1e-6)
