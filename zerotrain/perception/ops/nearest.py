"""Labels for the points that a model has not seen."""

import torch
from torch import Tensor

_DISTANCES_AT_ONCE = 2**22


def nearest_labels(wanted: Tensor, points: Tensor, labels: Tensor) -> Tensor:
    """For each `wanted` position, the label of the nearest of `points`. NaN and infinity get the commonest label."""
    result = labels.bincount().argmax().repeat(len(wanted))
    # A squared distance less the wanted position's own square, which is the same for all the points.
    points = points.double()
    squares = points.square().sum(1)
    finite = wanted.isfinite().all(1).nonzero()[:, 0]
    for rows in finite.split(max(_DISTANCES_AT_ONCE // len(points), 1)):
        result[rows] = labels[torch.addmm(squares, wanted[rows].double(), points.T, alpha=-2).argmin(1)]
    return result
