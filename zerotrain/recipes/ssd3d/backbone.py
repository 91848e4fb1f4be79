"""Three levels, each of which samples fewer points and describes their surroundings."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from zerotrain.perception.ops.point_search import farthest_point_sample
from zerotrain.recipes.ssd3d.layers import Ball, Neighbourhoods, Pointwise, take

_BALLS = (
    (Ball(0.2, 32, (16, 16, 32)), Ball(0.4, 32, (16, 16, 32)), Ball(0.8, 64, (32, 32, 64))),
    (Ball(0.4, 32, (64, 64, 128)), Ball(0.8, 32, (64, 64, 128)), Ball(1.6, 64, (64, 96, 128))),
    (Ball(1.6, 32, (128, 128, 256)), Ball(3.2, 32, (128, 192, 256)), Ball(4.8, 32, (128, 256, 256))),
)
WIDTHS = (1, 64, 128, 256)


class Level(nn.Module):
    def __init__(self, channels: int, balls: Sequence[Ball], width: int) -> None:
        super().__init__()
        self.group = Neighbourhoods(channels, balls, shells=True)
        self.fuse = Pointwise(self.group.width, width, eps=1e-5)

    def forward(self, xyz: Tensor, features: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        centres = take(xyz, chosen)
        return centres, self.fuse(self.group(xyz, features, centres).flatten(0, 1)).unflatten(0, chosen.shape)


class Backbone(nn.Module):
    """Of the points that it returns, the first half was sampled by features and the second by distance."""

    def __init__(self, samples: Sequence[int]) -> None:
        super().__init__()
        self.samples = samples
        self.levels = nn.ModuleList(map(Level, WIDTHS, _BALLS, WIDTHS[1:]))

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        first, second, third = self.levels
        xyz = points[..., :3]
        features = points[..., 3:]
        xyz, features = first(xyz, features, _sample(self.samples[0], xyz))

        count = self.samples[1]
        xyz, features = second(xyz, features, torch.cat([_sample(count, xyz, features), _sample(count, xyz)], dim=1))

        count = self.samples[2]
        half = xyz.shape[1] // 2
        chosen = [_sample(count, xyz[:, :half], features[:, :half]), half + _sample(count, xyz[:, half:])]
        return third(xyz, features, torch.cat(chosen, dim=1))


def _sample(count: int, *parts: Tensor) -> Tensor:
    points = torch.cat([part.detach().float() for part in parts], dim=-1)
    return farthest_point_sample(points, min(count, points.shape[1]))
