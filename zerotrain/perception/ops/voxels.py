"""Grouping rows by integer grid cell, in time and memory that do not depend on the size of the grid."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zerotrain.perception.ops.readback import ReadsBack, Steps
from zerotrain.perception.ops.sync_free import constant
from zerotrain.tensors.floats import at_least_fp32


@ReadsBack
def cell_keys(cells: Tensor, margin: int = 0) -> Steps[tuple[Tensor, list[int]]]:
    """One int64 per row of `cells` (N, D) that sorts as the rows do, and the key's stride along each axis.

    Every axis but the first gets `margin` spare cells, so a step of up to that many never lands in another line.
    """
    cells = cells.long()
    if len(cells) == 0:
        return cells.new_zeros(0), [1] * cells.shape[1]
    cells = cells - cells.amin(0)
    highest = yield cells.amax(0)
    sizes = [largest + 1 + margin for largest in highest]
    if math.prod(sizes) >= 2**62:
        raise ValueError(f"Cells that span {sizes} do not fit one 64-bit key. Crop the points, or use larger voxels.")
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    return (cells * constant(strides, cells)).sum(1), strides


@dataclass(frozen=True)
class Voxels:
    """The occupied cells of a grid, and which of them each row (a point, or a finer voxel) lies in.

    A voxel may hold thousands of points: too many to add up in half precision, as values or as gradients.
    """

    cells: Tensor  # (V, D), distinct and sorted
    owner: Tensor  # (N,), an index into cells
    counts: Tensor  # (V,)

    def mean(self, rows: Tensor) -> Tensor:
        """Average `rows` (N, C) over each voxel."""
        wide = at_least_fp32(rows)
        # index_add would keep the rows for the backward pass.
        sums = wide.new_zeros(len(self.cells), rows.shape[1]).scatter_add_(0, self.owner[:, None].expand_as(wide), wide)
        return (sums / self.counts[:, None]).to(rows.dtype)

    def broadcast(self, values: Tensor) -> Tensor:
        """Give each row its voxel's line of `values` (V, C)."""
        return at_least_fp32(values).index_select(0, self.owner).to(values.dtype)


@ReadsBack
def voxelize(cells: Tensor) -> Steps[Voxels]:
    """Group the equal rows of `cells` (N, D), such as (scan, x, y, z). Negative cells are fine."""
    keys, _ = yield from cell_keys.steps(cells)
    keys, order = keys.sort()
    is_new = keys.diff(prepend=keys[:1] - 1) > 0
    owner = torch.empty_like(order).scatter_(0, order, is_new.cumsum(0) - 1)
    (count,) = yield is_new.sum()[None]
    occupied = cells.new_empty(count, cells.shape[1])
    occupied[owner] = cells
    return Voxels(occupied, owner, owner.new_zeros(count).index_add_(0, owner, torch.ones_like(owner)))
