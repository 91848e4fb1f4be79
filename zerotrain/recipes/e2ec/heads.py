"""The layers that place and move contours.

Contours are fp32 (objects, vertices, 2) in input pixels. A batch's objects lie end to end, and `counts` says how many
each image has. Every layer also runs on no objects, so that all ranks call the same modules.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zerotrain.recipes.e2ec.contours import STRIDE
from zerotrain.tensors.floats import full_precision

GLOBAL_GAIN = 4
KERNEL = 9
DILATIONS = (1, 1, 1, 2, 2, 4, 4)


def dense_head(inputs: int, hidden: int, outputs: int, bias: float | None = None) -> nn.Sequential:
    last = nn.Conv2d(hidden, outputs, 1)
    if bias is not None and last.bias is not None:
        nn.init.constant_(last.bias, bias)
    return nn.Sequential(nn.Conv2d(inputs, hidden, 3, padding=1), nn.ReLU(), last)


def sample_features(features: Tensor, points: Tensor, counts: Sequence[int]) -> Tensor:
    """Read (images, C, H, W) bilinearly at each object's points, which gives (objects, C, points)."""
    height, width = features.shape[-2:]
    with full_precision(features):
        x, y = (points / STRIDE).unbind(-1)
        grids = torch.stack([2 * x / width - 1, 2 * y / height - 1], dim=-1).split(list(counts))
        per_image = [
            F.grid_sample(image, grid[None], align_corners=False)[0].transpose(0, 1)
            for image, grid in zip(features.float().split(1), grids, strict=True)
        ]
    return torch.cat(per_image)


class GlobalDeformation(nn.Module):
    """Moves all vertices at once, from the features at the centre and at every vertex."""

    def __init__(self, channels: int, hidden: int, vertices: int) -> None:
        super().__init__()
        self.features = dense_head(channels, hidden, channels)
        self.offsets = nn.Sequential(
            nn.Linear((vertices + 1) * channels, 4 * vertices, bias=False), nn.Linear(4 * vertices, 2 * vertices)
        )

    def forward(self, features: Tensor, centres: Tensor, contours: Tensor, counts: Sequence[int]) -> Tensor:
        points = torch.cat([centres[:, None], contours], dim=1)
        sampled = sample_features(self.features(features), points, counts)
        offsets = self.offsets(sampled.flatten(1)).float().unflatten(1, (-1, 2))
        return contours.detach() + GLOBAL_GAIN * STRIDE * offsets


def circular_layer(inputs: int, outputs: int, dilation: int = 1) -> nn.Sequential:
    padding = KERNEL // 2 * dilation
    conv = nn.Conv1d(inputs, outputs, KERNEL, padding=padding, dilation=dilation, padding_mode="circular")
    return nn.Sequential(conv, nn.ReLU(), nn.BatchNorm1d(outputs))


class Refiner(nn.Module):
    """Moves each vertex, by circular convolutions over the features sampled along the contour."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.entry = circular_layer(channels + 2, width)
        self.blocks = nn.ModuleList(circular_layer(width, width, dilation) for dilation in DILATIONS)
        joined = (len(DILATIONS) + 1) * width
        self.summary = nn.Conv1d(joined, 2 * width, 1)
        self.offsets = nn.Sequential(
            nn.Conv1d(joined + 2 * width, 2 * width, 1),
            nn.ReLU(),
            nn.Conv1d(2 * width, width // 2, 1),
            nn.ReLU(),
            nn.Conv1d(width // 2, 2, 1),
        )
        for layer in self.modules():
            if isinstance(layer, nn.Conv1d) and layer.bias is not None:
                nn.init.normal_(layer.weight, std=0.01)
                nn.init.zeros_(layer.bias)

    def forward(self, sampled: Tensor, contours: Tensor) -> Tensor:
        from_corner = contours - contours.amin(dim=1, keepdim=True)
        states = [self.entry(torch.cat([sampled, from_corner.transpose(1, 2)], dim=1))]
        for block in self.blocks:
            states.append(states[-1] + block(states[-1]))
        joined = torch.cat(states, dim=1)
        summary = self.summary(joined).amax(dim=2, keepdim=True).expand(-1, -1, joined.shape[2])
        return contours + self.offsets(torch.cat([summary, joined], dim=1)).float().transpose(1, 2)
