"""Modulated deformable convolution (DCNv2) with stride 1 and "same" padding."""

import functools
import importlib
import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zerotrain.tensors.floats import at_least_fp32, full_precision

log = logging.getLogger(__name__)


def deform_conv2d(x: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Convolve `x` (B, C, H, W) with an odd k x k `weight` whose taps move and fade at each position.

    `offset` (B, 2 k k, H, W) holds (dy, dx) for each tap in turn, and `mask` (B, k k, H, W) scales each tap.
    Outside the map the input is zero. This is torchvision's operator where that is installed.
    """
    native = torchvision_deform_conv2d()
    if native is None:
        return portable_deform_conv2d(x, offset, mask, weight, bias)
    with full_precision(x):
        x, offset, mask, weight, bias = map(at_least_fp32, (x, offset, mask, weight, bias))
        return native(x, offset, weight, bias, padding=weight.shape[-1] // 2, mask=mask)


def portable_deform_conv2d(x: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`deform_conv2d` in plain torch: one `grid_sample` for all taps, then a 1x1 convolution."""
    batch, _, height, width = x.shape
    size = weight.shape[-1]
    # Half precision cannot tell neighbouring positions apart on a large map.
    with full_precision(x):
        x = at_least_fp32(x)
        offset = at_least_fp32(offset)
        steps = functools.partial(torch.arange, device=x.device, dtype=x.dtype)
        taps = steps(size) - size // 2
        dy, dx = offset.reshape(batch, size, size, 2, height, width).unbind(3)
        rows = dy + (taps[:, None, None, None] + steps(height)[:, None])
        columns = dx + (taps[:, None, None] + steps(width))
        grid = torch.stack([(2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1], dim=-1)
        sampled = F.grid_sample(x, grid.flatten(1, 3), align_corners=False)
        sampled = sampled.unflatten(2, (size * size, height)) * mask[:, None]
    return F.conv2d(sampled.flatten(1, 2), weight.flatten(1)[..., None, None], bias)


@functools.cache
def torchvision_deform_conv2d() -> Callable[..., Tensor] | None:
    """torchvision's operator, or None where torchvision is absent or does not load."""
    try:
        return importlib.import_module("torchvision.ops").deform_conv2d
    except (ImportError, OSError, RuntimeError, AttributeError) as error:  # as when built for another torch
        if not (isinstance(error, ModuleNotFoundError) and error.name == "torchvision"):
            log.warning("torchvision does not load (%s), so deformable convolutions run in plain torch.", error)
        return None


class DeformConv2d(nn.Conv2d):
    """A 3x3 DCNv2 layer that predicts its own offsets and masks. They start at 0 and 1/2."""

    bias: Tensor

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1)
        self.steering = nn.Conv2d(in_channels, 27, 3, padding=1)
        for parameter in (self.bias, *self.steering.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        offset, mask = self.steering(x).split([18, 9], dim=1)
        return deform_conv2d(x, offset, mask.sigmoid(), self.weight, self.bias)
