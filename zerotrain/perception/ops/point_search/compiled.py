"""The CPU implementation, in loops that numba vectorises. See `portable` for the contract."""

import numba
import numpy as np
import torch
from torch import Tensor


def farthest_point_sample(points: Tensor, count: int) -> Tensor:
    chosen = np.zeros((len(points), count), dtype=np.int64)
    for cloud, out in zip(points.numpy(), chosen, strict=True):
        _sample(cloud, out)
    return torch.from_numpy(chosen)


def ball_query(points: Tensor, centres: Tensor, inner_squared: float, outer_squared: float, count: int) -> Tensor:
    found = np.full((len(points), centres.shape[2], count), -1, dtype=np.int64)
    for cloud, around, out in zip(points.numpy(), centres.numpy(), found, strict=True):
        _query(cloud, around, np.float32(inner_squared), np.float32(outer_squared), out)
    return torch.from_numpy(found)


@numba.njit(cache=True, nogil=True)
def _sample(points: np.ndarray, chosen: np.ndarray) -> None:
    channels, size = points.shape
    nearest = np.full(size, np.inf, dtype=np.float32)
    # Floats that are not negative order as their bits do, and only an integer maximum vectorises.
    nearest_bits = nearest.view(np.int32)
    distances = np.zeros(size, dtype=np.float32)
    for step in range(1, len(chosen)):
        for channel in range(channels):
            values = points[channel]
            latest = values[chosen[step - 1]]
            for i in range(size):
                distances[i] += (values[i] - latest) * (values[i] - latest)
        for i in range(size):
            nearest[i] = distances[i] if distances[i] < nearest[i] else nearest[i]
            distances[i] = 0
        farthest = np.int32(0)
        for i in range(size):
            farthest = max(farthest, nearest_bits[i])
        for i in range(size):
            if nearest_bits[i] == farthest:
                chosen[step] = i
                break


@numba.njit(cache=True, nogil=True)
def _query(points: np.ndarray, centres: np.ndarray, inner: np.float32, outer: np.float32, found: np.ndarray) -> None:
    size = points.shape[1]
    count = found.shape[1]
    xs = points[0]
    ys = points[1]
    zs = points[2]
    hits = np.zeros((size + 7) // 8 * 8, dtype=np.uint8)
    # Hits are rare, so they are looked for eight at a time.
    eights = hits.view(np.uint64)
    for centre in range(centres.shape[1]):
        x = centres[0, centre]
        y = centres[1, centre]
        z = centres[2, centre]
        for i in range(size):
            distance = (xs[i] - x) * (xs[i] - x) + (ys[i] - y) * (ys[i] - y) + (zs[i] - z) * (zs[i] - z)
            hits[i] = (distance == 0) | ((distance >= inner) & (distance < outer))
        filled = 0
        for group in range(len(eights)):
            if eights[group]:
                for i in range(8 * group, 8 * group + 8):
                    if hits[i] and filled < count:
                        found[centre, filled] = i
                        filled += 1
                if filled == count:
                    break
