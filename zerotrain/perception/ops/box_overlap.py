"""Exact overlap of rotated boxes (see `boxes` for the layout), and non-maximum suppression. Runs on CPU, in fp64."""

import math

import numba
import numpy as np
import torch
from torch import Tensor

# Each of the four cuts adds one vertex at most, and at most doubles them if rounding makes the polygon concave.
_MAX_VERTICES = 64


def bev_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU (N, M) of the boxes' footprints."""
    return _over_union(_shared_areas(_rows(first), _rows(second)), first[:, 3:5], second[:, 3:5])


def iou_3d(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU (N, M) of the boxes' volumes."""
    top = np.minimum.outer(first[:, 2] + first[:, 5] / 2, second[:, 2] + second[:, 5] / 2)
    bottom = np.maximum.outer(first[:, 2] - first[:, 5] / 2, second[:, 2] - second[:, 5] / 2)
    shared = _shared_areas(_rows(first), _rows(second)) * np.maximum(top - bottom, 0)
    return _over_union(shared, first[:, 3:6], second[:, 3:6])


def nms(boxes: Tensor, scores: Tensor, threshold: float, limit: int, labels: Tensor | None = None) -> Tensor:
    """Indices, best first, of up to `limit` boxes whose bird's-eye IoU with each better one kept is <= threshold.

    With `labels`, only boxes of the same label are compared.
    """
    order = scores.argsort(descending=True, stable=True)
    groups = np.zeros(len(order), dtype=np.int64) if labels is None else labels[order].cpu().numpy()
    kept = _suppress(_rows(boxes[order].detach().cpu().numpy()), groups, float(threshold), limit)
    return order[torch.from_numpy(kept).to(order.device)]


def _rows(boxes: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(boxes, dtype=np.float64)


def _over_union(shared: np.ndarray, first_sizes: np.ndarray, second_sizes: np.ndarray) -> np.ndarray:
    union = np.add.outer(first_sizes.prod(axis=1), second_sizes.prod(axis=1)) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


@numba.njit(cache=True)
def _shared_area(a: np.ndarray, b: np.ndarray, scratch: np.ndarray) -> float:
    """Clip a's footprint in b's frame, where b's sides are parallel to the axes."""
    dx = a[0] - b[0]
    dy = a[1] - b[1]
    reach = (math.sqrt(a[3] * a[3] + a[4] * a[4]) + math.sqrt(b[3] * b[3] + b[4] * b[4])) / 2
    if not dx * dx + dy * dy < reach * reach or min(a[3], a[4], b[3], b[4]) <= 0:
        return 0.0
    x = dx * math.cos(b[6]) + dy * math.sin(b[6])
    y = dy * math.cos(b[6]) - dx * math.sin(b[6])
    cos = math.cos(a[6] - b[6])
    sin = math.sin(a[6] - b[6])
    polygon = scratch[0]
    clipped = scratch[1]
    for corner in range(4):
        along = a[3] / 2 if corner in (0, 3) else -a[3] / 2
        across = a[4] / 2 if corner < 2 else -a[4] / 2
        polygon[corner, 0] = x + along * cos - across * sin
        polygon[corner, 1] = y + along * sin + across * cos
    size = 4
    for side in range(4):
        axis = side // 2
        sign = 1 - 2 * (side % 2)
        kept = 0
        for i in range(size):
            j = (i + 1) % size
            here = b[3 + axis] / 2 - sign * polygon[i, axis]
            there = b[3 + axis] / 2 - sign * polygon[j, axis]
            if here >= 0:
                clipped[kept, 0] = polygon[i, 0]
                clipped[kept, 1] = polygon[i, 1]
                kept += 1
            if here * there < 0:
                for k in range(2):
                    clipped[kept, k] = polygon[i, k] + (polygon[j, k] - polygon[i, k]) * here / (here - there)
                kept += 1
        polygon, clipped = clipped, polygon
        size = kept
    twice = 0.0
    for i in range(size):
        j = (i + 1) % size
        twice += polygon[i, 0] * polygon[j, 1] - polygon[j, 0] * polygon[i, 1]
    return abs(twice) / 2


@numba.njit(cache=True)
def _shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    scratch = np.empty((2, _MAX_VERTICES, 2))
    areas = np.empty((len(first), len(second)))
    for i in range(len(first)):
        for j in range(len(second)):
            areas[i, j] = _shared_area(first[i], second[j], scratch)
    return areas


@numba.njit(cache=True)
def _suppress(boxes: np.ndarray, groups: np.ndarray, threshold: float, limit: int) -> np.ndarray:
    scratch = np.empty((2, _MAX_VERTICES, 2))
    kept = np.empty(limit, dtype=np.int64)
    count = 0
    for i in range(len(boxes)):
        if count == limit:
            break
        for j in kept[:count]:
            if groups[i] != groups[j]:
                continue
            shared = _shared_area(boxes[i], boxes[j], scratch)
            if shared > threshold * (boxes[i, 3] * boxes[i, 4] + boxes[j, 3] * boxes[j, 4] - shared):
                break
        else:
            kept[count] = i
            count += 1
    return kept[:count]
