"""DLA-34, and the neck that merges its four maps into one at stride 4 by iterative deep aggregation.

DLA-34's modules carry the names that the published ImageNet weights and timm's use.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from zerotrain.errors import InputError
from zerotrain.perception.ops.deform_conv import DeformConv2d
from zerotrain.weights.module import load_into

log = logging.getLogger(__name__)

# The classifier, and two shortcuts whose results the published network discards.
UNUSED_WEIGHTS = ("fc.", "level3.project.", "level4.project.")
EXPECTED_WEIGHTS = (
    "model.backbone_weights takes DLA-34's ImageNet weights, with keys such as "
    "base_layer.0.weight (timm's dla34.in1k, or dla34-ba72cf86.pth), and needs the default model.widths."
)


def conv_bn(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


class Block(nn.Module):
    """The basic residual block."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv_bn(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = conv_bn(outputs, outputs, 3)

    def forward(self, x: Tensor, shortcut: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(x)) + shortcut).relu()


class Root(nn.Module):
    """Aggregates several maps with a 1x1 convolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv, self.bn = conv_bn(inputs, outputs, 1)

    def forward(self, *maps: Tensor) -> Tensor:
        return self.bn(self.conv(torch.cat(maps, dim=1))).relu()


class Tree(nn.Module):
    """Two blocks and their root, which also takes `joined` channels from outside and, if asked, the pooled input."""

    def __init__(self, inputs: int, outputs: int, stride: int, joined: int = 0, join_input: bool = False) -> None:
        super().__init__()
        self.join_input = join_input
        self.pool = nn.MaxPool2d(stride) if stride > 1 else nn.Identity()
        self.project = nn.Sequential(*conv_bn(inputs, outputs, 1)) if stride > 1 else nn.Identity()
        self.tree1 = Block(inputs, outputs, stride)
        self.tree2 = Block(outputs, outputs, 1)
        if join_input:
            joined += inputs
        self.root = Root(2 * outputs + joined, outputs)

    def forward(self, x: Tensor, *joined: Tensor) -> Tensor:
        pooled = self.pool(x)
        first = self.tree1(x, self.project(pooled))
        second = self.tree2(first, first)
        if self.join_input:
            joined = (*joined, pooled)
        return self.root(second, first, *joined)


class DeepTree(nn.Module):
    """A tree of depth 2, at half its input's resolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(2)
        self.tree1 = Tree(inputs, outputs, stride=2)
        self.tree2 = Tree(outputs, outputs, stride=1, joined=inputs + outputs)

    def forward(self, x: Tensor) -> Tensor:
        first = self.tree1(x)
        return self.tree2(first, self.pool(x), first)


class DLA34(nn.Module):
    """Gives the maps at strides 4, 8, 16 and 32, whose channels are the last four of the six `widths`."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.base_layer = nn.Sequential(*conv_bn(3, widths[0], 7), nn.ReLU())
        self.level0 = nn.Sequential(*conv_bn(widths[0], widths[0], 3), nn.ReLU())
        self.level1 = nn.Sequential(*conv_bn(widths[0], widths[1], 3, stride=2), nn.ReLU())
        self.level2 = Tree(widths[1], widths[2], stride=2)
        self.level3 = DeepTree(widths[2], widths[3])
        self.level4 = DeepTree(widths[3], widths[4])
        self.level5 = Tree(widths[4], widths[5], stride=2, join_input=True)

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = [self.level2(self.level1(self.level0(self.base_layer(image))))]
        for level in (self.level3, self.level4, self.level5):
            maps.append(level(maps[-1]))
        return maps


def load_imagenet_weights(backbone: DLA34, path: Path) -> None:
    """Fill the whole backbone from a file, or refuse the file."""
    try:
        fit = load_into(backbone, path)
    except InputError as error:
        raise InputError(f"{error}\n{EXPECTED_WEIGHTS}") from None
    fit.unexpected = [name for name in fit.unexpected if not name.startswith(UNUSED_WEIGHTS)]
    differences = fit.differences()
    if differences:
        raise InputError(f"{path} does not fit the backbone:{differences}\n{EXPECTED_WEIGHTS}")
    log.info("The backbone starts from %s.", path)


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
        self.lifts = nn.ModuleList()
        for level in (2, 1, 0):
            for _ in range(level, 3):
                self.lifts.append(Merge(widths[level + 1], widths[level], 2, deformable))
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
