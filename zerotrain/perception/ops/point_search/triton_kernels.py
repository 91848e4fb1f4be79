"""The CUDA implementation. See `portable` for the contract. Only `dispatch` imports this, once Triton is found."""

import torch
import triton
import triton.language as tl
from torch import Tensor

SAMPLE_BLOCK = 4096
SAMPLE_OPTIONS = {"num_warps": 16, "enable_fp_fusion": False}
QUERY_BLOCKS = {"CENTRES": 8, "POINTS": 512}
QUERY_OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}


def farthest_point_sample(points: Tensor, count: int) -> Tensor:
    batch, channels, size = points.shape
    chosen = torch.zeros(batch, count, dtype=torch.long, device=points.device)
    nearest = points.new_full((batch, size), torch.inf)
    block = min(SAMPLE_BLOCK, triton.next_power_of_2(size))
    with torch.cuda.device_of(points):
        sample_kernel[(batch,)](points, nearest, chosen, channels, size, count, BLOCK=block, **SAMPLE_OPTIONS)
    return chosen


def ball_query(points: Tensor, centres: Tensor, inner_squared: float, outer_squared: float, count: int) -> Tensor:
    batch, _, size = points.shape
    queries = centres.shape[2]
    found = torch.full((batch, queries, count), -1, dtype=torch.long, device=points.device)
    grid = (triton.cdiv(queries, QUERY_BLOCKS["CENTRES"]), batch)
    radii = float(inner_squared), float(outer_squared)
    with torch.cuda.device_of(points):
        query_kernel[grid](points, centres, found, size, queries, count, *radii, **QUERY_BLOCKS, **QUERY_OPTIONS)
    return found


# Triton reads a kernel's annotations as types of its own, so these arguments have none of Python's.
@triton.jit(do_not_specialize=["channels", "size", "count"])
def sample_kernel(points, nearest, chosen, channels, size, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """One program per cloud, since each choice depends on the one before."""
    cloud = tl.program_id(0).to(tl.int64)
    points += cloud * channels * size
    nearest += cloud * size
    latest = 0
    for step in range(1, count):
        farthest = -1.0
        winner = 0
        for start in range(0, size, BLOCK):
            index = start + tl.arange(0, BLOCK)
            inside = index < size
            distances = tl.zeros((BLOCK,), tl.float32)
            for channel in range(channels):
                values = points + channel * size
                offsets = tl.load(values + index, mask=inside, other=0.0) - tl.load(values + latest)
                distances += offsets * offsets
            before = tl.load(nearest + index, mask=inside, other=-1.0)
            after = tl.where(distances < before, distances, before)
            tl.store(nearest + index, after, mask=inside)
            value, position = tl.max(after, axis=0, return_indices=True, return_indices_tie_break_left=True)
            winner = tl.where(value > farthest, start + position, winner)
            farthest = tl.maximum(value, farthest)
        latest = winner
        tl.store(chosen + cloud * count + step, latest)
        # The next round reads what other threads of this program may have just stored.
        tl.debug_barrier()


@triton.jit(do_not_specialize=["size", "queries", "count"])
def query_kernel(  # type: ignore[no-untyped-def]
    points, centres, found, size, queries, count, inner, outer, CENTRES: tl.constexpr, POINTS: tl.constexpr
):
    """One program per block of centres. A running count of the hits gives each its slot."""
    cloud = tl.program_id(1).to(tl.int64)
    points += cloud * 3 * size
    centres += cloud * 3 * queries
    rows = tl.program_id(0) * CENTRES + tl.arange(0, CENTRES)
    slots = found + (cloud * queries + rows[:, None]) * count
    filled = tl.zeros((CENTRES,), tl.int32)
    for start in range(0, size, POINTS):
        index = start + tl.arange(0, POINTS)
        distances = tl.zeros((CENTRES, POINTS), tl.float32)
        for axis in tl.static_range(3):
            values = tl.load(points + axis * size + index, mask=index < size, other=0.0)
            origins = tl.load(centres + axis * queries + rows, mask=rows < queries, other=0.0)
            offsets = values[None, :] - origins[:, None]
            distances += offsets * offsets
        hit = (distances == 0) | ((distances >= inner) & (distances < outer))
        hit = hit & (index < size)[None, :] & (rows < queries)[:, None]
        slot = filled[:, None] + tl.cumsum(hit.to(tl.int32), axis=1) - 1
        tl.store(slots + slot, index[None, :], mask=hit & (slot < count))
        filled += tl.sum(hit.to(tl.int32), axis=1)
