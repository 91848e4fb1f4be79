"""Upright 3D boxes: rows of (x, y, z of the centre, length, width, height, yaw), with z up and yaw from +x to +y."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zerotrain.perception.ops.sync_free import constant

# The bottom face, anticlockwise from the front left, then the top face.
_CORNER_SIGNS = [[x, y, z] for z in (-1, 1) for x, y in ((1, 1), (-1, 1), (-1, -1), (1, -1))]


@dataclass
class Detections:
    """What a detector finds in one scan, best first."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor


def wrap_angle(angles: Tensor, start: float = -math.pi, period: float = 2 * math.pi) -> Tensor:
    """The angles, moved by whole periods into [start, start + period)."""
    return (angles - start) % period + start


def rotate_z(points: Tensor, angles: Tensor) -> Tensor:
    """Turn points (..., 3) about the z axis. It uses no matrix product, which autocast would round."""
    x, y, z = points.unbind(dim=-1)
    cos = angles.cos()
    sin = angles.sin()
    return torch.stack([x * cos - y * sin, x * sin + y * cos, z], dim=-1)


def box_corners(boxes: Tensor) -> Tensor:
    """The corners (M, 8, 3): the bottom face anticlockwise from the front left, then the top face."""
    offsets = constant(_CORNER_SIGNS, boxes) * boxes[:, None, 3:6] / 2
    return boxes[:, None, :3] + rotate_z(offsets, boxes[:, None, 6])


def to_box_frame(points: Tensor, boxes: Tensor) -> Tensor:
    """Points (..., 3) along the axes of boxes (..., 7), from their centres. The leading shapes broadcast."""
    return rotate_z(points - boxes[..., :3], -boxes[..., 6])


def points_in_boxes(points: Tensor, boxes: Tensor, margin: float = 0.0) -> Tensor:
    """A mask (N, M) of which points (N, 3 or more) lie in which boxes, each grown by `margin` per side."""
    local = to_box_frame(points[:, None, :3], boxes)
    return (local.abs() <= boxes[:, 3:6] / 2 + margin).all(dim=-1)
