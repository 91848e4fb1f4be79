"""Sorting a cloud into the upright columns of a ground grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional as F

from zerotrain.perception.ops.sync_free import constant, group_indices, true_indices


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
    most: int
    """How many pillars the fullest cloud has, counting those past the limit."""


def grid_shape(point_range: Sequence[float], pillar_size: float) -> tuple[int, int]:
    """The number of cells along x and y."""
    along_x = round((point_range[3] - point_range[0]) / pillar_size)
    along_y = round((point_range[4] - point_range[1]) / pillar_size)
    return along_x, along_y


def make_pillars(
    points: Tensor,
    point_range: Sequence[float],
    pillar_size: float,
    slots: int,
    limit: int | None,
    sizes: Sequence[int] | None = None,
) -> Pillars:
    """The pillars that the points (N, C) reach, in that order, each with its first `slots` points.

    With a `limit`, only the first so many are kept. With `sizes`, the points are clouds of those sizes, end to end, and
    each has its own pillars and its own limit.
    """
    sizes = sizes or [len(points)]
    clouds = group_indices(sizes, points)
    width, height = grid_shape(point_range, pillar_size)
    cells = ((points[:, :2] - constant(point_range[:2], points)) / pillar_size).floor()
    inside = ((cells >= 0) & (cells < constant([width, height], points))).all(dim=1)
    inside &= (points[:, 2] >= point_range[2]) & (points[:, 2] < point_range[5])
    cells = cells.long()

    keys = torch.where(inside, (clouds * height + cells[:, 1]) * width + cells[:, 0], -1)
    sorted_keys, by_cell = keys.sort(stable=True)
    starts = torch.searchsorted(sorted_keys, keys)
    is_first = inside & (by_cell[starts] == torch.arange(len(points), device=points.device))
    earlier = F.pad(is_first.cumsum(dim=0), (1, 0))
    before_cloud = earlier[constant([0, *accumulate(sizes)], clouds)]
    # The one wait for the device.
    filled = before_cloud.diff().tolist()
    if limit is None:
        limit = max(filled)
    is_kept = is_first & (earlier[:-1] - before_cloud[clouds] < limit)
    firsts = true_indices(is_kept, sum(min(count, limit) for count in filled))
    starts = starts[firsts]
    counts = (torch.searchsorted(sorted_keys, keys[firsts], right=True) - starts).clamp(max=slots)

    slot = torch.arange(slots, device=points.device)
    used = slot < counts[:, None]
    members = by_cell[starts[:, None] + slot * used]
    return Pillars(points[members] * used[..., None], counts, cells[firsts], clouds[firsts], max(filled))
