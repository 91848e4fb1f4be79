"""Sorting a cloud into the upright columns of a ground grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from zerotrain.perception.ops.no_wait import constant, owners


@dataclass
class Pillars:
    points: Tensor
    """(P, slots, C), with zeros in the unused slots."""
    counts: Tensor
    """(P,) used slots."""
    cells: Tensor
    """(P, 2) grid position along x and y."""
    clouds: Tensor
    """(P,) the cloud that each one is of."""


def grid_shape(point_range: Sequence[float], pillar_size: float) -> tuple[int, int]:
    """The number of cells along x and y."""
    along_x, along_y = (round((point_range[axis + 3] - point_range[axis]) / pillar_size) for axis in range(2))
    return along_x, along_y


def make_pillars(
    points: Tensor,
    point_range: Sequence[float],
    pillar_size: float,
    slots: int,
    limit: int,
    sizes: Sequence[int] | None = None,
) -> Pillars:
    """The first `limit` pillars that the points (N, C) reach, in that order, each with its first `slots` points.

    With `sizes`, the points are clouds of those sizes, end to end, and each has its own pillars and its own limit.
    """
    sizes = sizes or [len(points)]
    clouds = owners(sizes, points)
    width, height = grid_shape(point_range, pillar_size)
    cells = ((points[:, :2] - constant(point_range[:2], points)) / pillar_size).floor()
    inside = ((cells >= 0) & (cells < constant([width, height], points))).all(dim=1)
    inside &= (points[:, 2] >= point_range[2]) & (points[:, 2] < point_range[5])
    cells = cells.long()

    keys = torch.where(inside, (clouds * height + cells[:, 1]) * width + cells[:, 0], -1)
    sorted_keys, by_cell = keys.sort(stable=True)
    starts = torch.searchsorted(sorted_keys, keys)
    is_first = inside & (by_cell[starts] == torch.arange(len(points), device=points.device))
    earlier = is_first.cumsum(dim=0) - is_first.long()
    cloud_starts = constant([0, *accumulate(sizes)], clouds)[clouds]
    firsts = (is_first & (earlier - earlier[cloud_starts] < limit)).nonzero()[:, 0]
    starts = starts[firsts]
    counts = (torch.searchsorted(sorted_keys, keys[firsts], right=True) - starts).clamp(max=slots)

    slot = torch.arange(slots, device=points.device)
    used = slot < counts[:, None]
    members = by_cell[starts[:, None] + slot * used]
    return Pillars(points[members] * used[..., None], counts, cells[firsts], clouds[firsts])
