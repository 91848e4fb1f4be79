"""Pointwise layers, and the pooling of a point's neighbours.

Positions stay in fp32 and reach a layer only as offsets within a ball.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from zerotrain.perception.layers import NeighbourPool
from zerotrain.perception.ops.point_search import ball_query

_EPS = 1e-3


@dataclass(frozen=True)
class Ball:
    radius: float
    neighbours: int
    widths: tuple[int, ...]


class Pointwise(nn.Sequential):
    """Linear, BatchNorm and ReLU between each two widths, on rows of features."""

    def __init__(self, *widths: int, eps: float = _EPS) -> None:
        super().__init__()
        for before, after in pairwise(widths):
            self.extend([nn.Linear(before, after), nn.BatchNorm1d(after, eps=eps), nn.ReLU(inplace=True)])


def take(values: Tensor, index: Tensor) -> Tensor:
    """Rows of values (B, N, C) by an index (B, ...) into each cloud."""
    batch, size, channels = values.shape
    rows = index.flatten(1) + size * torch.arange(batch, device=index.device)[:, None]
    return values.reshape(-1, channels).index_select(0, rows.flatten()).view(*index.shape, channels)


class Neighbourhoods(nn.Module):
    """One branch per ball, joined. With `shells`, each ball starts where the one before it ends."""

    def __init__(self, channels: int, balls: Sequence[Ball], shells: bool) -> None:
        super().__init__()
        self.balls = balls
        self.shells = shells
        self.branches = nn.ModuleList(NeighbourPool(channels, ball.widths, _EPS) for ball in balls)
        self.width = sum(ball.widths[-1] for ball in balls)

    def forward(self, xyz: Tensor, features: Tensor, centres: Tensor) -> Tensor:
        pooled = []
        inner = 0.0
        for ball, branch in zip(self.balls, self.branches, strict=True):
            neighbours = ball_query(xyz, centres, ball.radius, ball.neighbours, inner)
            pooled.append(branch(xyz, features, centres, neighbours))
            if self.shells:
                inner = ball.radius
        return torch.cat(pooled, dim=-1)
