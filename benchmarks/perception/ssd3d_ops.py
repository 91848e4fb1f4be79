"""The share of farthest-point sampling and ball query in a full-size training step of 3DSSD.

python -m benchmarks.perception.ssd3d_ops [--data-root KITTI] [--batch-size 1] [--steps 3]
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from zerotrain.perception.datasets.kitti import Kitti, SyntheticKitti
from zerotrain.perception.ops.point_search import ball_query, farthest_point_sample
from zerotrain.recipes.ssd3d import SSD3D, backbone, layers
from zerotrain.runtime import devices
from zerotrain.tensors.batches import to_device

POINTS = 16384


def clock() -> float:
    """On one CPU thread this is processor time, which other jobs disturb less than wall time."""
    if not devices.on_gpu():
        return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()
    torch.cuda.synchronize()
    return time.perf_counter()


def timed(function: Callable[..., Any], name: str, seconds: dict[str, float]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        start = clock()
        result = function(*arguments)
        seconds[name] += clock() - start
        return result

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", help="KITTI's folder; without it, generated scenes are used")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--steps", type=int, default=3, help="measured steps, after one to warm up")
    options = parser.parse_args()

    device = devices.current()
    data = Kitti(options.data_root, num_points=POINTS) if options.data_root else SyntheticKitti(num_points=POINTS)
    batch = to_device(data.collate([data[index % len(data)] for index in range(options.batch_size)]), device)
    model = SSD3D().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        torch.stack([value for name, value in model(batch).items() if "loss" in name]).sum().backward()
        optimizer.step()

    step()
    runs: list[dict[str, float]] = [defaultdict(float) for _ in range(options.steps)]
    for seconds in runs:
        with (
            mock.patch.object(backbone, "farthest_point_sample", timed(farthest_point_sample, "sampling", seconds)),
            mock.patch.object(layers, "ball_query", timed(ball_query, "ball query", seconds)),
        ):
            timed(step, "whole step", seconds)()

    medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    print(f"{device}, {torch.get_num_threads()} threads, batch {options.batch_size}; median of {options.steps} steps")
    for name, value in medians.items():
        print(f"{name:<12}{value:8.3f} s{value / medians['whole step']:8.1%}")


if __name__ == "__main__":
    main()
