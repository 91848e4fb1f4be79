"""Everything about a batch that has no weights: its voxels at each scale, their neighbours, and the input features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zerotrain.errors import InputError
from zerotrain.perception.ops.readback import together
from zerotrain.perception.ops.submanifold import Neighbours, find_neighbours
from zerotrain.perception.ops.sync_free import constant, group_indices
from zerotrain.perception.ops.voxels import Voxels, voxelize

POINT_FEATURES = 13


def check_point_range(point_range: Sequence[float]) -> None:
    if len(point_range) != 6 or any(low >= high for low, high in zip(point_range[:3], point_range[3:], strict=True)):
        raise InputError(
            f"point_range must be the lowest x, y, z and then the highest x, y, z, in metres, not {point_range}."
        )


@dataclass(frozen=True)
class Level:
    """What one stage works on."""

    voxels: Voxels  # of the points, at the scale of the convolutions
    neighbours: Neighbours
    context: Voxels  # of those voxels, two to a side
    pooled: Voxels  # of the points, at the scale of the stage's output

    def pool(self, features: Tensor) -> Tensor:
        """Average through the points, since a scale's cells need not nest in the next one's."""
        return self.pooled.mean(self.voxels.broadcast(features))


class Pyramid:
    """A volume cut into `grid` cells, and into ceil(grid / scale) cells for each of `scales`."""

    def __init__(
        self, point_range: Sequence[float], grid: Sequence[int], scales: Sequence[int], kernel_size: int
    ) -> None:
        check_point_range(point_range)
        if len(grid) != 3 or min(grid) < 1:
            raise InputError(f"model.grid must be the number of voxels along x, y and z, not {grid}.")
        if not scales or min(scales) < 1:
            raise InputError(f"model.scales must hold a pooling scale per stage, such as [2, 4, 8, 16], not {scales}.")
        if kernel_size < 1 or kernel_size % 2 == 0:
            raise InputError(f"model.kernel_size must be odd and positive, not {kernel_size}.")
        self.point_range = list(point_range)
        self.origin = list(point_range[:3])
        self.extent = [high - low for low, high in zip(point_range[:3], point_range[3:], strict=True)]
        self.grid = list(grid)
        self.scales = list(scales)
        self.kernel_size = kernel_size

    def build(self, points: Tensor, normals: Tensor, sizes: Sequence[int]) -> tuple[Tensor, list[Level]]:
        """Each point's input features in fp32, and a level per stage. `sizes` are the lengths of the scans."""
        xyz = points[:, :3].float()
        scan = group_indices(sizes, xyz)
        origin, extent, grid = constant([self.origin, self.extent, self.grid], xyz)
        # The grid goes on outside the volume, where rotation takes its corners, but not as far as a stray point may.
        position = ((xyz - origin) / extent).clamp(-4, 5)

        jobs = {}
        for scale in {1, *self.scales}:
            cells = (position * constant([math.ceil(size / scale) for size in self.grid], xyz)).floor().long()
            jobs[scale] = voxelize.steps(torch.cat([scan[:, None], cells], 1))
        voxels = dict(zip(jobs, together(list(jobs.values())), strict=True))

        finest = voxels[1]
        corners = origin + finest.cells[:, 1:] * extent / grid
        offsets = [xyz - finest.broadcast(anchors) for anchors in (finest.mean(xyz), corners)]
        features = torch.cat([points.float(), *offsets, normals.float()], 1)

        outputs = [voxels[scale] for scale in self.scales]
        inputs = [finest, *outputs[:-1]]
        halving = constant([1, 2, 2, 2], scan)
        searches = together.steps([find_neighbours.steps(each.cells, self.kernel_size) for each in inputs])
        groupings = together.steps([voxelize.steps(each.cells // halving) for each in inputs])
        neighbours, contexts = together([searches, groupings])
        return features, list(map(Level, inputs, neighbours, contexts, outputs))
