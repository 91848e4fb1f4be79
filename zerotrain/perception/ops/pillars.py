"""Sorting a cloud into the upright columns of a ground grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Pillars:
    points: Tensor
    """(P, slots, C), with zeros in the unused slots."""
    counts: Tensor
    """(P,) used slots."""
    cells: Tensor
    """(P, 2) grid position along x and y."""


def grid_shape(point_range: Sequence[float], pillar_size: float) -> tuple[int, int]:
    """The number of cells along x and y."""
    along_x, along_y = (round((point_range[axis + 3] - point_range[axis]) / pillar_size) for axis in range(2))
    return along_x, along_y


def make_pillars(points: Tensor, point_range: Sequence[float], pillar_size: float, slots: int, limit: int) -> Pillars:
    """The first `limit` pillars that the points (N, C) reach, in that order, each with its first `slots` points."""
    width, height = grid_shape(point_range, pillar_size)
    cells = ((points[:, :2] - points.new_tensor(point_range[:2])) / pillar_size).floor()
    inside = ((cells >= 0) & (cells < points.new_tensor([width, height]))).all(dim=1)
    inside &= (points[:, 2] >= point_range[2]) & (points[:, 2] < point_range[5])
    points, cells = points[inside], cells[inside].long()

    keys, by_cell = (cells[:, 1] * width + cells[:, 0]).sort(stable=True)
    counts = keys.unique_consecutive(return_counts=True)[1]
    starts = counts.cumsum(dim=0) - counts
    kept = by_cell[starts].argsort()[:limit]
    starts, counts = starts[kept], counts[kept].clamp(max=slots)

    slot = torch.arange(slots, device=points.device)
    used = slot < counts[:, None]
    members = by_cell[starts[:, None] + slot * used]
    return Pillars(points[members] * used[..., None], counts, cells[by_cell[starts]])
