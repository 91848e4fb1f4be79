"""E2EC's losses, in fp32. Each is a sum over objects, which the model divides by its loss weight."""

import torch
from torch import Tensor
from torch.nn import functional as F

PROBABILITY_FLOOR = 1e-4
INTERPOLATION = 10


def heat_targets(shape: torch.Size, images: Tensor, labels: Tensor, cells: Tensor, radii: Tensor) -> Tensor:
    """Heat maps of `shape` (images, classes, H, W), with a Gaussian of height 1 at each object's cell."""
    count, classes, height, width = shape
    radii = radii[:, None]

    def profile(length: int, centres: Tensor) -> Tensor:
        distance = torch.arange(length, device=cells.device) - centres[:, None]
        return torch.exp(-0.5 * (distance / ((2 * radii + 1) / 6)) ** 2) * (distance.abs() <= radii)

    gaussians = profile(height, cells[:, 1])[:, :, None] * profile(width, cells[:, 0])[:, None, :]
    planes = (images * classes + labels)[:, None, None].expand_as(gaussians)
    return gaussians.new_zeros(count * classes, height, width).scatter_reduce_(0, planes, gaussians, "amax").view(shape)


def focal_loss(logits: Tensor, heat: Tensor) -> Tensor:
    """CenterNet's focal loss, summed over all cells."""
    probability = logits.sigmoid().clamp(PROBABILITY_FLOOR, 1 - PROBABILITY_FLOOR)
    at_peaks = (1 - probability) ** 2 * probability.log()
    elsewhere = (1 - heat) ** 4 * probability**2 * (1 - probability).log()
    return -torch.where(heat == 1, at_peaks, elsewhere).sum()


def contour_loss(contours: Tensor, targets: Tensor) -> Tensor:
    """Each contour's mean smooth-L1 distance from its target, vertex by vertex."""
    return F.smooth_l1_loss(contours, targets, reduction="none").mean(dim=(1, 2)).sum()


def dynamic_matching_loss(before: Tensor, after: Tensor, targets: Tensor, keys: Tensor, images: Tensor) -> Tensor:
    """Pulls each vertex to the outline, and a vertex to each key vertex. `before` is matched, and `after` is moved.

    Key vertices are averaged within an image, not over the batch, so that splitting a batch changes nothing.
    """
    shares = torch.arange(INTERPOLATION, device=targets.device)[:, None] / INTERPOLATION
    outline = torch.lerp(targets[:, :, None], targets.roll(-1, dims=1)[:, :, None], shares).flatten(1, 2)
    to_outline = contour_loss(after, outline.take_along_dim(_nearest(before, outline), dim=1))

    pulled = after.take_along_dim(_nearest(targets, before), dim=1)
    key_errors = (F.smooth_l1_loss(pulled, targets, reduction="none").sum(dim=2) * keys).sum(dim=1)
    same_image = images[:, None] == images
    image_objects = same_image.sum(dim=1)
    image_keys = (same_image * keys.sum(dim=1)).sum(dim=1)
    to_keys = (key_errors * image_objects / (2 * image_keys + 1)).sum()
    return (to_outline + to_keys) / 2


@torch.no_grad()
def _nearest(points: Tensor, candidates: Tensor) -> Tensor:
    """The index (objects, points, 1) of the candidate nearest to each point."""
    dx, dy = (points[:, :, None, axis] - candidates[:, None, :, axis] for axis in (0, 1))
    return dx.square_().add_(dy.square_()).argmin(dim=2, keepdim=True)
