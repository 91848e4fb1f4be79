"""The point embedding, the stages and the classifier of LSK3DNet."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from zerotrain.perception.ops.submanifold import Neighbours, SubmanifoldConv3d
from zerotrain.recipes.lsk3dnet.geometry import POINT_FEATURES, Level
from zerotrain.tensors.floats import at_least_fp32, full_precision

SLOPE = 0.1
# The classifier's hidden units are taken in parts, so that only one part's gradient exists at a time.
_PARTS = 4


class RowNorm(nn.Module):
    """BatchNorm that also trains on a single row, as an almost empty scan gives at a coarse scale."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(channels)

    def forward(self, rows: Tensor) -> Tensor:
        if len(rows) == 1:
            return self.norm(rows.repeat(2, 1))[:1]
        return self.norm(rows)


def point_embedding(width: int) -> nn.Sequential:
    return nn.Sequential(
        RowNorm(POINT_FEATURES),
        nn.Linear(POINT_FEATURES, width),
        RowNorm(width),
        nn.ReLU(),
        nn.Linear(width, width),
        RowNorm(width),
        nn.ReLU(),
        nn.Linear(width, width),
    )


class ResidualBlock(nn.Module):
    """Two large kernels beside a 1x1x1 shortcut."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.conv1 = SubmanifoldConv3d(width, width, kernel_size)
        self.norm1 = RowNorm(width)
        self.conv2 = SubmanifoldConv3d(width, width, kernel_size)
        self.norm2 = RowNorm(width)
        self.shortcut = nn.Sequential(nn.Linear(width, width, bias=False), RowNorm(width))

    def forward(self, features: Tensor, neighbours: Neighbours) -> Tensor:
        hidden = nn.functional.leaky_relu_(self.norm1(self.conv1(features, neighbours)), SLOPE)
        return nn.functional.leaky_relu_(self.norm2(self.conv2(hidden, neighbours)) + self.shortcut(features), SLOPE)


def _activation() -> nn.Module:
    return nn.LeakyReLU(SLOPE, inplace=True)


class PointBranch(nn.Module):
    """Joins each voxel's own features with those of the coarser cell around it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        self.own = nn.Sequential(nn.Linear(width, width), _activation())
        self.around = nn.Sequential(
            nn.Linear(width, half),
            _activation(),
            RowNorm(half),
            nn.Linear(half, half),
            _activation(),
            RowNorm(half),
            nn.Linear(half, width),
            _activation(),
        )
        self.join = nn.Sequential(nn.Linear(2 * width, width), _activation(), nn.Linear(width, width))

    def forward(self, features: Tensor, level: Level) -> Tensor:
        around = level.context.broadcast(self.around(level.context.mean(features)))
        # The authors join after spreading to the points. Joining first gives the same values from fewer rows.
        return level.pool(self.join(torch.cat([self.own(features), around], 1)))


class Stage(nn.Module):
    """Two residual blocks and a point branch."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(ResidualBlock(width, kernel_size) for _ in range(2))
        self.branch = PointBranch(width)

    def forward(self, features: Tensor, level: Level) -> tuple[Tensor, Tensor]:
        """The next stage's input, and this stage's part of the classifier's. Both are on `level.pooled`."""
        convolved = features
        for block in self.blocks:
            convolved = block(convolved, level.neighbours)
        branch = self.branch(features + convolved, level)
        return branch + level.pool(convolved), branch


class Classifier(nn.Sequential):
    """Two layers on each point's joined branches, in fp32. The first is applied per voxel, so the join never exists."""

    def __init__(self, channels: int, width: int, labels: int) -> None:
        super().__init__(nn.Linear(channels, width), nn.ReLU(), nn.Linear(width, labels))

    def forward(self, branches: Sequence[Tensor], levels: Sequence[Level]) -> Tensor:  # type: ignore[override]
        first, _, last = cast(list[nn.Linear], list(self))
        points = len(levels[0].pooled.owner)
        logits = at_least_fp32(last.bias[None])
        first_weights = at_least_fp32(first.weight).chunk(_PARTS)
        first_biases = at_least_fp32(first.bias).chunk(_PARTS)
        last_weights = last.weight.chunk(_PARTS, dim=1)
        with full_precision(logits):
            for weights, bias, outer in zip(first_weights, first_biases, last_weights, strict=True):
                hidden = bias.repeat(points, 1)
                for branch, level, weight in zip(branches, levels, weights.chunk(len(levels), dim=1), strict=True):
                    hidden += level.pooled.broadcast(nn.functional.linear(at_least_fp32(branch), weight))
                logits = logits + nn.functional.linear(hidden.relu_(), at_least_fp32(outer))
        return logits
