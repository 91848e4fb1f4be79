"""Candidates, the boxes predicted at them, and the encoding of those boxes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from zerotrain.perception.ops.boxes import wrap_angle
from zerotrain.perception.ops.sync_free import constant
from zerotrain.recipes.ssd3d.layers import Ball, Neighbourhoods, Pointwise

BINS = 12
_BIN_WIDTH = 2 * math.pi / BINS
_MAX_SHIFT = (3.0, 3.0, 2.0)
_MIN_SIZE = 0.1
_BALLS = (Ball(4.8, 16, (256, 256, 512)), Ball(6.4, 32, (256, 512, 1024)))


@dataclass
class Candidates:
    """The head's output, in fp32. Every field is (B, candidates, ...)."""

    seeds: Tensor
    shifts: Tensor
    """As predicted, before clamping."""
    positions: Tensor
    class_logits: Tensor
    offsets: Tensor
    half_sizes: Tensor
    bin_logits: Tensor
    residuals: Tensor
    """One per heading bin, in units of the bin's width."""

    def residuals_at(self, bins: Tensor) -> Tensor:
        return self.residuals.gather(-1, bins[..., None])[..., 0]

    def boxes(self, bins: Tensor) -> Tensor:
        """The boxes (B, candidates, 7), with the heading taken from the given bins."""
        yaws = wrap_angle((bins + self.residuals_at(bins)) * _BIN_WIDTH)
        sizes = (2 * self.half_sizes).clamp(min=_MIN_SIZE)
        return torch.cat([self.positions.detach() + self.offsets, sizes, yaws[..., None]], dim=-1)


def encode_heading(yaws: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest bin, and what is left in units of the bin's width."""
    nearest = (yaws / _BIN_WIDTH + 0.5).floor()
    return nearest.long() % BINS, yaws / _BIN_WIDTH - nearest


class Head(nn.Module):
    def __init__(self, channels: int, num_classes: int) -> None:
        super().__init__()
        self.shift = nn.Sequential(*Pointwise(channels, 128), nn.Linear(128, 3))
        self.group = Neighbourhoods(channels, _BALLS, shells=False)
        self.shared = Pointwise(self.group.width, 512, 128)
        self.classify = nn.Sequential(*Pointwise(128, 128), nn.Linear(128, num_classes))
        self.regress = nn.Sequential(*Pointwise(128, 128), nn.Linear(128, 6 + 2 * BINS))

    def forward(self, xyz: Tensor, features: Tensor) -> Candidates:
        seeds = xyz[:, : xyz.shape[1] // 2]
        shape = seeds.shape[:2]
        shifts = self.shift(features[:, : shape[1]].flatten(0, 1)).float().unflatten(0, shape)
        limit = constant(_MAX_SHIFT, shifts)
        positions = seeds + shifts.clamp(-limit, limit)
        shared = self.shared(self.group(xyz, features, positions).flatten(0, 1))
        class_logits = self.classify(shared).float().unflatten(0, shape)
        box_terms = self.regress(shared).float().unflatten(0, shape).split([3, 3, BINS, BINS], dim=-1)
        return Candidates(seeds, shifts, positions, class_logits, *box_terms)
