"""Show that the 9x9x9 submanifold convolution's time and memory follow the occupied voxels, and not the grid.

The scene is copies of one patch of bumpy ground. More copies add voxels, and wider spacing only enlarges the grid.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from zerotrain.perception.ops.submanifold import Neighbours, SubmanifoldConv3d, find_neighbours
from zerotrain.perception.ops.voxels import voxelize

KERNEL_SIZE = 9
PATCH_SIDE = 100
REPEATS = 3
CASES = [(1, 128), (4, 128), (16, 128), (64, 128), (4, 12_800), (4, 1_280_000)]


def scene(copies: int, spacing: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    x, y = (torch.rand(PATCH_SIDE, PATCH_SIDE, generator=generator) < 0.4).nonzero().T
    z = (4 * (x / 7).sin() + 4 * (y / 11).cos()).long()
    patch = torch.stack([torch.zeros_like(x), x, y, z], 1)
    side = round(copies**0.5)
    shifts = torch.tensor([[0, copy // side, copy % side, 0] for copy in range(copies)]) * spacing
    return voxelize((patch + shifts[:, None]).flatten(0, 1)).cells


def cpu_milliseconds(work: Callable[[], object]) -> int:
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return round(1000 * min(times))


def peak_mebibytes(work: Callable[[], object]) -> float:
    """The most tensor memory that `work` holds at once, from the allocator's own events."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return round(max(accumulate(event.nbytes() for event in events)) / 2**20, 1)


def measure(copies: int, spacing: int, channels: int) -> dict[str, float]:
    cells = scene(copies, spacing)
    conv = SubmanifoldConv3d(channels, channels, KERNEL_SIZE)
    features = torch.randn(len(cells), channels, requires_grad=True)

    def forward_and_backward(neighbours: Neighbours) -> None:
        torch.autograd.grad(conv(features, neighbours).sum(), [features, conv.weight])

    search = partial(find_neighbours, cells, KERNEL_SIZE)
    convolve = partial(forward_and_backward, search())
    return {
        "voxels": len(cells),
        "grid_cells": int((cells.amax(0) - cells.amin(0) + 1).prod()),
        "search_ms": cpu_milliseconds(search),
        "search_mib": peak_mebibytes(search),
        "conv_ms": cpu_milliseconds(convolve),
        "conv_mib": peak_mebibytes(convolve),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channels", type=int, default=16)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows = [measure(copies, spacing, args.channels) for copies, spacing in CASES]
    if args.json:
        print(json.dumps(rows))
        return
    print("".join(f"{name:>20}" for name in rows[0]))
    for row in rows:
        print("".join(f"{value:>20,}" for value in row.values()))


if __name__ == "__main__":
    main()
