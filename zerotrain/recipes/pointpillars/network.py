"""The layers: from pillars to an image, through three stages, to one output per anchor."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

_EPS = 1e-3
_CLASS_PRIOR = 0.01
_UP_WIDTH = 128
_STAGES = ((64, 3), (128, 5), (256, 5))
"""Width, and the number of convolutions after the strided one."""

PILLAR_WIDTH = 64
DEEPEST_STRIDE = 2 ** len(_STAGES)


class PillarEncoder(nn.Module):
    """From described points (P, slots, 10) to one vector per pillar. Empty slots take part, as published."""

    def __init__(self, momentum: float) -> None:
        super().__init__()
        self.linear = nn.Linear(10, PILLAR_WIDTH, bias=False)
        self.norm = nn.BatchNorm1d(PILLAR_WIDTH, _EPS, momentum)

    def forward(self, points: Tensor) -> Tensor:
        encoded = self.norm(self.linear(points.flatten(0, 1))).unflatten(0, points.shape[:2])
        return encoded.max(dim=1).values.relu()


class Backbone(nn.Module):
    """Gives 384 channels at half the resolution of its input."""

    def __init__(self, momentum: float) -> None:
        super().__init__()

        def normed(layer: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
            return [layer, nn.BatchNorm2d(layer.out_channels, _EPS, momentum), nn.ReLU(inplace=True)]

        self.stages, self.ups = nn.ModuleList(), nn.ModuleList()
        before = PILLAR_WIDTH
        for depth, (width, more) in enumerate(_STAGES):
            layers = normed(nn.Conv2d(before, width, 3, stride=2, padding=1, bias=False))
            for _ in range(more):
                layers += normed(nn.Conv2d(width, width, 3, padding=1, bias=False))
            self.stages.append(nn.Sequential(*layers))
            self.ups.append(
                nn.Sequential(*normed(nn.ConvTranspose2d(width, _UP_WIDTH, 2**depth, 2**depth, bias=False)))
            )
            before = width

    def forward(self, image: Tensor) -> Tensor:
        scales = []
        for stage, up in zip(self.stages, self.ups, strict=True):
            image = stage(image)
            scales.append(up(image))
        return torch.cat(scales, dim=1)


@dataclass
class AnchorOutputs:
    """One frame's outputs, in fp32, with a row per anchor."""

    class_logits: Tensor
    deltas: Tensor
    direction_logits: Tensor


class Head(nn.Module):
    def __init__(self, num_classes: int, anchors_per_cell: int) -> None:
        super().__init__()
        self.anchors_per_cell = anchors_per_cell
        self.classify, self.regress, self.direct = (
            nn.Conv2d(len(_STAGES) * _UP_WIDTH, anchors_per_cell * width, 1) for width in (num_classes, 7, 2)
        )
        assert self.classify.bias is not None
        nn.init.constant_(self.classify.bias, math.log(_CLASS_PRIOR / (1 - _CLASS_PRIOR)))
        nn.init.normal_(self.regress.weight, std=0.001)

    def forward(self, features: Tensor) -> list[AnchorOutputs]:
        maps = (layer(features).float().permute(0, 2, 3, 1) for layer in (self.classify, self.regress, self.direct))
        rows = (each.unflatten(3, (self.anchors_per_cell, -1)).flatten(1, 3) for each in maps)
        return list(map(AnchorOutputs, *rows))
