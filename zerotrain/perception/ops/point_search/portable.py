"""Plain torch, for any device. It defines the contract of the other implementations.

Clouds are contiguous fp32 of shape (B, C, N). Squared distances are summed channel by channel with no fused
multiply-add, so all implementations round alike and pick the same points.
"""

import torch
from torch import Tensor

_PAIRS_PER_CHUNK = 1 << 24


def farthest_point_sample(points: Tensor, count: int) -> Tensor:
    batch, channels, size = points.shape
    chosen = torch.zeros(batch, count, dtype=torch.long, device=points.device)
    nearest = points.new_full((batch, size), torch.inf)
    for step in range(1, count):
        latest = points.gather(2, chosen[:, step - 1, None, None].expand(-1, channels, 1))
        nearest = torch.fmin(nearest, _squared_distances(points, latest)[:, 0])
        chosen[:, step] = nearest.argmax(dim=1)
    return chosen


def ball_query(points: Tensor, centres: Tensor, inner_squared: float, outer_squared: float, count: int) -> Tensor:
    """The first `count` hits of each centre, with -1 in the slots that are left."""
    batch, _, size = points.shape
    index = torch.arange(size, device=points.device)
    found = []
    for chunk in centres.split(max(1, _PAIRS_PER_CHUNK // (batch * size)), dim=2):
        distances = _squared_distances(points, chunk)
        hit = (distances == 0) | ((distances >= inner_squared) & (distances < outer_squared))
        found.append(torch.where(hit, index, size).topk(min(count, size), largest=False).values)
    first = torch.cat(found, dim=1)
    return torch.nn.functional.pad(first.masked_fill(first == size, -1), (0, count - first.shape[2]), value=-1)


def _squared_distances(points: Tensor, centres: Tensor) -> Tensor:
    # torch.cdist expands the square, which errs by centimetres at 70 m and leaves a point at a distance from itself.
    first, *others = (points[:, :, None, :] - centres[:, :, :, None]).square_().unbind(dim=1)
    return sum(others, start=first)
