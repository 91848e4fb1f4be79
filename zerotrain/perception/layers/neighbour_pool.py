"""The set abstraction of PointNet++: a shared network on each centre's neighbours, and their maximum."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zerotrain.perception.layers.folding import Spread, after_product, fold, measures
from zerotrain.perception.layers.sweep import Plan, Sweep
from zerotrain.tensors.floats import full_precision, widened


class NeighbourPool(nn.Module):
    """Linear, BatchNorm and ReLU for each of `widths`, on each neighbour's offset and features. Then the maximum.

    It keeps nothing per neighbour but the index, and computes in fp32 under autocast too. `layers` holds the weights of
    the plain form, less its last ReLU. The linear layers in it are never called.
    """

    def __init__(
        self, channels: int, widths: Sequence[int], eps: float = 1e-5, momentum: float | None = 0.1, bias: bool = True
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in pairwise([3 + channels, *widths]):
            layers += [nn.Linear(before, after, bias), nn.BatchNorm1d(after, eps, momentum), nn.ReLU(inplace=True)]
        self.layers = nn.Sequential(*layers[:-1])

    @torch._disable_dynamo
    def forward(self, xyz: Tensor, features: Tensor, centres: Tensor, neighbours: Tensor) -> Tensor:
        """From xyz (B, N, 3), features (B, N, C), centres (B, M, 3) and indices (B, M, slots) to (B, M, widths[-1])."""
        clouds, count, slots = neighbours.shape
        firsts = xyz.shape[1] * torch.arange(clouds, device=xyz.device)
        neighbours = (neighbours + firsts[:, None, None]).flatten(0, 1).int()
        order, reach = _by_reach(neighbours)
        with full_precision(xyz):
            rows = widened(features.flatten(0, 1))
            inputs = xyz.flatten(0, 1).to(rows), rows, centres.flatten(0, 1)[order].to(rows), neighbours[order]
            pooled = self._pool(inputs, reach, slots).index_select(0, order.argsort())
        # Unlike relu, this keeps only a mask for the backward pass.
        return pooled.masked_fill_(pooled <= 0, 0).to(features.dtype).unflatten(0, (clouds, count))

    def _pool(self, inputs: Sequence[Tensor], reach: Sequence[int], slots: int) -> Tensor:
        """A norm needs all neighbours' moments before the next layer can run, so each layer takes a sweep."""
        layers: list[Any] = list(self.layers)
        *hidden, (linear, norm) = zip(layers[::3], layers[1::3], strict=True)
        folded: list[Tensor] = []
        for earlier, its_norm in hidden:
            spread = Spread.unused(earlier.in_features, inputs[1])
            if measures(its_norm):
                mean, covariance, *_ = (
                    Sweep.apply(Plan(reach, slots, True), None, *inputs, *folded)
                    if folded
                    else checkpoint(_input_spread, *inputs, use_reentrant=False, preserve_rng_state=False)
                )
                spread = Spread(mean, covariance, len(reach) * slots)
            folded += fold(earlier.weight, earlier.bias, its_norm, spread)

        # The last norm keeps the order of a channel's values or reverses it, so it can come after the maximum.
        weight = widened(linear.weight)
        signs = weight.new_ones(len(weight)) if norm.weight is None else 1 - 2 * (norm.weight < 0).to(weight)
        plan = Plan(reach, slots, measures(norm))
        mean, covariance, best = Sweep.apply(plan, signs[:, None] * weight, *inputs, *folded)
        scale, shift = after_product(weight, linear.bias, norm, Spread(mean, covariance, len(reach) * slots))
        return torch.addcmul(shift, best, scale * signs)


def _input_spread(xyz: Tensor, features: Tensor, centres: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the covariance of each neighbour's offset and features. A point's features count once per use."""
    points = neighbours.flatten().long()
    rows = max(neighbours.numel(), 1)
    # In fp32, products this tall and narrow lose digits.
    offsets = xyz.T.double()[:, points].view(3, *neighbours.shape).sub_(centres.T[..., None]).flatten(1)
    uses = offsets.new_zeros(len(features)).scatter_add_(0, points, offsets.new_ones(()).expand(len(points)))
    means = offsets.sum(dim=1) / rows, uses @ features.double() / rows
    offsets = offsets.sub_(means[0][:, None])
    centred = features - means[1]
    across = offsets.new_zeros(3, len(features)).scatter_add_(1, points.expand(3, -1), offsets) @ centred
    halves = [offsets @ offsets.T, across], [across.T, (centred.T * uses) @ centred]
    covariance = torch.cat([torch.cat(half, dim=1) for half in halves]) / rows
    return torch.cat(means).to(features.dtype), covariance.to(features.dtype)


def _by_reach(neighbours: Tensor) -> tuple[Tensor, list[int]]:
    """Ball query fills spare slots with the first neighbour. This sorts the centres by their slots before those."""
    centres, slots = neighbours.shape
    if not neighbours.is_cpu:
        # To read the counts, the host would have to wait for the device.
        return torch.arange(centres, device=neighbours.device), [slots] * centres
    places = torch.arange(slots, dtype=neighbours.dtype)
    reach, order = (((neighbours != neighbours[:, :1]) * places).amax(1) + 1).sort(descending=True, stable=True)
    return order, reach.tolist()
