"""Pointwise layers, and the pooling of a point's neighbours.

Positions stay in fp32 and reach a layer only as offsets within a ball, which half precision holds well.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from zerotrain.perception.ops.point_search import ball_query


@dataclass(frozen=True)
class Ball:
    radius: float
    neighbours: int
    widths: tuple[int, ...]


class Pointwise(nn.Sequential):
    """Linear, BatchNorm and ReLU between each two widths, on rows of features."""

    def __init__(self, *widths: int, eps: float = 1e-3) -> None:
        super().__init__()
        for before, after in pairwise(widths):
            self.extend([nn.Linear(before, after), nn.BatchNorm1d(after, eps=eps), nn.ReLU(inplace=True)])


def take(values: Tensor, index: Tensor) -> Tensor:
    """Rows of values (B, N, C) by an index (B, ...) into each cloud."""
    batch, size, channels = values.shape
    rows = index.flatten(1) + size * torch.arange(batch, device=index.device)[:, None]
    return values.reshape(-1, channels).index_select(0, rows.flatten()).view(*index.shape, channels)


class Branch(nn.Module):
    """Encodes the given neighbours of each centre and keeps their maximum. Nearly all activations are in here."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        # The last ReLU commutes with the maximum, and after it has far less to compute and keep.
        self.layers = nn.Sequential(*list(Pointwise(3 + channels, *widths))[:-1])

    def forward(self, xyz: Tensor, features: Tensor, centres: Tensor, neighbours: Tensor) -> Tensor:
        offsets = take(xyz, neighbours) - centres[:, :, None]
        rows = torch.cat([offsets.to(features.dtype), take(features, neighbours)], dim=-1)
        encoded = self.layers(rows.flatten(0, 2)).unflatten(0, neighbours.shape)
        return encoded.max(dim=2).values.relu()


class Neighbourhoods(nn.Module):
    """One branch per ball, joined. With `shells`, each ball starts where the one before it ends."""

    def __init__(self, channels: int, balls: Sequence[Ball], shells: bool) -> None:
        super().__init__()
        self.balls = balls
        self.shells = shells
        self.branches = nn.ModuleList(Branch(channels, ball.widths) for ball in balls)
        self.width = sum(ball.widths[-1] for ball in balls)

    def forward(self, xyz: Tensor, features: Tensor, centres: Tensor) -> Tensor:
        pooled, inner = [], 0.0
        for ball, branch in zip(self.balls, self.branches, strict=True):
            neighbours = ball_query(xyz, centres, ball.radius, ball.neighbours, inner)
            pooled.append(branch(xyz, features, centres, neighbours))
            inner = ball.radius if self.shells else 0.0
        return torch.cat(pooled, dim=-1)
