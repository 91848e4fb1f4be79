"""Iterative deep aggregation: merges the backbone's four maps into one at stride 4."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from zerotrain.perception.ops.deform_conv import DeformConv2d


def mixing_layer(inputs: int, outputs: int, deformable: bool) -> nn.Sequential:
    conv = DeformConv2d(inputs, outputs) if deformable else nn.Conv2d(inputs, outputs, 3, padding=1)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


def bilinear_upsampler(channels: int, factor: int) -> nn.ConvTranspose2d:
    """A learned depthwise upsampling that starts as bilinear interpolation."""
    layer = nn.ConvTranspose2d(channels, channels, 2 * factor, factor, factor // 2, groups=channels, bias=False)
    tent = 1 - (torch.arange(2 * factor) + 0.5 - factor).abs() / factor
    with torch.no_grad():
        layer.weight.copy_(torch.outer(tent, tent).repeat(channels, 1, 1, 1))
    return layer


class Merge(nn.Module):
    """Brings a coarse map to a fine map's width and resolution, and mixes their sum."""

    def __init__(self, coarse: int, fine: int, factor: int, deformable: bool) -> None:
        super().__init__()
        self.project = mixing_layer(coarse, fine, deformable)
        self.upsample = bilinear_upsampler(fine, factor)
        self.mix = mixing_layer(fine, fine, deformable)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return self.mix(self.upsample(self.project(coarse)) + fine)


class Neck(nn.Module):
    """Three passes each lift all coarser maps by one level; the last map of each pass then joins the finest."""

    def __init__(self, widths: Sequence[int], deformable: bool) -> None:
        super().__init__()
        self.lifts = nn.ModuleList(
            Merge(widths[level + 1], widths[level], 2, deformable) for level in (2, 1, 0) for _ in range(level, 3)
        )
        self.joins = nn.ModuleList(Merge(widths[level], widths[0], 2**level, deformable) for level in (1, 2))

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        maps = list(maps)
        lifts = iter(self.lifts)
        results = []
        for level in (2, 1, 0):
            for index in range(level, 3):
                maps[index + 1] = next(lifts)(maps[index + 1], maps[index])
            results.append(maps[-1])
        merged = results.pop()
        for join in self.joins:
            merged = join(results.pop(), merged)
        return merged
