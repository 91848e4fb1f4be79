"""Submanifold 3D convolution in plain torch: a dense convolution's values, at the occupied voxels only.

Pairs of neighbours are found once and packed into tiles that share a kernel offset. One batched product then serves
many offsets, so a 9x9x9 kernel does not cost 729 launches, and the backward pass gathers again instead of keeping a
row per pair.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from zerotrain.perception.ops.readback import ReadsBack, Steps, together
from zerotrain.perception.ops.voxels import cell_keys
from zerotrain.tensors.chunks import rows_per_chunk
from zerotrain.tensors.floats import product_dtype

SHORTEST_TILE = 4
LONGEST_TILE = 256


@dataclass(frozen=True)
class Neighbours:
    """Each pair of voxels within a kernel's reach, once. Spare slots of a tile hold the index `voxels`."""

    voxels: int
    kernel_size: int
    offsets: Tensor  # (tiles,): where `later` lies as seen from `earlier`, as an index into the flattened kernel
    earlier: Tensor  # (tiles, tile length), int32
    later: Tensor

    def chunks(self, channels: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Chunks of tiles as (offsets, voxels read, voxels written), with every pair in both directions."""
        step = rows_per_chunk(channels * max(channels, self.earlier.shape[1]), self.offsets.device, fewest=1)
        for start in range(0, len(self.offsets), step):
            chunk = slice(start, start + step)
            offsets = self.offsets[chunk]
            earlier = self.earlier[chunk].long()
            later = self.later[chunk].long()
            yield offsets, later, earlier
            yield self.kernel_size**3 - 1 - offsets, earlier, later


@ReadsBack
def find_neighbours(cells: Tensor, kernel_size: int) -> Steps[Neighbours]:
    """Pair up `cells` (V, 4): distinct, sorted rows of (scan, x, y, z), as `voxelize` gives them."""
    if kernel_size < 1 or kernel_size % 2 == 0:
        raise ValueError(f"A submanifold kernel needs a centre, so its size must be odd, not {kernel_size}.")
    keys, strides = yield from cell_keys.steps(cells, margin=kernel_size // 2)
    searches = [_pairs_in_plane(keys, strides, kernel_size, dx) for dx in range(kernel_size // 2 + 1)]
    _, *planes = yield from together.steps([_check_order(keys), *searches])
    offsets, earlier, later = (torch.cat(parts) for parts in zip(*planes, strict=True))
    return (yield from _pack(offsets, earlier, later, len(cells), kernel_size))


def _check_order(keys: Tensor) -> Steps[None]:
    (misplaced,) = yield (keys[1:] <= keys[:-1]).sum()[None]
    if misplaced:
        raise ValueError("The cells must be distinct and sorted. Pass voxelize(cells).cells.")


def _pairs_in_plane(keys: Tensor, strides: list[int], size: int, dx: int) -> Steps[tuple[Tensor, Tensor, Tensor]]:
    """The pairs that are `dx` apart in x, sorted by offset.

    Neighbours along z are consecutive in key order, so two searches find a whole column of the kernel.
    """
    radius = size // 2
    dy = torch.arange(-radius if dx else 0, radius + 1, device=keys.device)
    shifts = dx * strides[1] + dy[:, None] * strides[2]
    # Every plane holds these two at once, so they are kept small.
    first = torch.searchsorted(keys, keys + (shifts - radius).clamp(min=1), out_int32=True).flatten()
    counts = torch.searchsorted(keys, keys + (shifts + radius), out_int32=True, right=True).flatten() - first
    (pairs,) = yield counts.sum()[None]
    column = torch.repeat_interleave(counts.long(), output_size=pairs)
    later = torch.arange(pairs, device=keys.device) + (first - counts.cumsum(0) + counts)[column]
    line = column // max(len(keys), 1)
    dz = keys[later] - (keys + shifts).flatten()[column]
    offsets, order = (((dx + radius) * size + dy[line] + radius) * size + dz + radius).int().sort(stable=True)
    return offsets, (column - line * len(keys)).int()[order], later.int()[order]


def _pack(offsets: Tensor, earlier: Tensor, later: Tensor, voxels: int, size: int) -> Steps[Neighbours]:
    counts = torch.searchsorted(offsets, torch.arange(size**3 + 1, dtype=offsets.dtype, device=offsets.device)).diff()
    # An offset wastes half a tile on average, and this length keeps that near an eighth of the pairs.
    length = min(max(len(offsets) // (2 * size**3), SHORTEST_TILE), LONGEST_TILE)
    tiles = (counts + length - 1) // length
    (total,) = yield tiles.sum()[None]
    spare = tiles * length - counts
    slots = torch.arange(len(offsets), device=offsets.device) + (spare.cumsum(0) - spare)[offsets]
    tile_offsets = torch.repeat_interleave(tiles, output_size=total)
    packed = earlier.new_full((2, total * length), voxels)
    packed[0, slots] = earlier
    packed[1, slots] = later
    return Neighbours(voxels, size, tile_offsets, packed[0].view(-1, length), packed[1].view(-1, length))


def _with_spare_row(rows: Tensor) -> Tensor:
    return nn.functional.pad(rows, (0, 0, 0, 1))


def _gather(rows: Tensor, tiles: Tensor) -> Tensor:
    return rows.index_select(0, tiles.flatten()).unflatten(0, tiles.shape)


def _scatter(total: Tensor, tiles: Tensor, values: Tensor) -> None:
    total.index_add_(0, tiles.flatten(), values.flatten(0, 1).to(total.dtype))


class _Convolution(torch.autograd.Function):
    """Products run in the features' type, and sums in at least fp32."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, neighbours: Neighbours) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.neighbours = neighbours
        dtype = features.dtype
        wide = torch.promote_types(features.dtype, torch.float32)
        kernel = weight.flatten(0, 2)
        rows = _with_spare_row(features)
        total = (rows @ kernel[len(kernel) // 2].to(dtype)).to(wide)
        for offsets, read, written in neighbours.chunks(max(kernel.shape[1:])):
            _scatter(total, written, _gather(rows, read) @ kernel.index_select(0, offsets).to(dtype))
        return total[:-1].to(dtype, copy=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        features, weight = ctx.saved_tensors
        dtype = features.dtype
        wide = torch.promote_types(features.dtype, torch.float32)
        kernel = weight.flatten(0, 2)
        rows = _with_spare_row(features)
        upstream = _with_spare_row(upstream)
        centre = len(kernel) // 2
        rows_grad = (upstream @ kernel[centre].to(dtype).T).to(wide)
        kernel_grad = kernel.new_zeros(kernel.shape, dtype=wide)
        kernel_grad[centre] = rows.T @ upstream
        for offsets, read, written in ctx.neighbours.chunks(max(kernel.shape[1:])):
            output_grad = _gather(upstream, written)
            _scatter(rows_grad, read, output_grad @ kernel.index_select(0, offsets).to(dtype).mT)
            kernel_grad.index_add_(0, offsets, (_gather(rows, read).mT @ output_grad).to(wide))
        return rows_grad[:-1].to(dtype), kernel_grad.view(weight.shape).to(weight.dtype), None


def submanifold_conv3d(features: Tensor, weight: Tensor, neighbours: Neighbours) -> Tensor:
    """Convolve `features` (V, in) with `weight` (k, k, k, in, out), whose leading axes are x, y, z. Obeys autocast."""
    if len(features) != neighbours.voxels or weight.shape[:3] != (neighbours.kernel_size,) * 3:
        raise ValueError(
            f"These neighbours are for {neighbours.voxels} voxels and kernel size {neighbours.kernel_size}, "
            f"not for features {tuple(features.shape)} and weight {tuple(weight.shape)}."
        )
    return _Convolution.apply(features.to(product_dtype(features)), weight, neighbours)


class SubmanifoldConv3d(nn.Module):
    """A submanifold convolution without bias, initialised as `nn.Conv3d` is."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(kernel_size, kernel_size, kernel_size, in_channels, out_channels))
        bound = 1 / math.sqrt(in_channels * kernel_size**3)
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, features: Tensor, neighbours: Neighbours) -> Tensor:
        return submanifold_conv3d(features, self.weight, neighbours)
