"""Targets and the seven losses."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from zerotrain.perception.ops.boxes import box_corners, points_in_boxes, to_box_frame
from zerotrain.perception.ops.sync_free import constant
from zerotrain.recipes.ssd3d.head import Candidates, encode_heading
from zerotrain.tensors.means import global_mean

_MAX_DISTANCE = 10.0
_SEED_MARGIN = 0.05


def detection_losses(found: Candidates, boxes: Sequence[Tensor], labels: Sequence[Tensor]) -> dict[str, Tensor]:
    """The losses of a batch, given each cloud's boxes and labels, and the number of positives per cloud."""
    inside, truth, classes = _assign(found.positions.detach(), boxes, labels)
    from_top = found.positions.detach() - truth[..., :3]
    from_top[..., 2] -= truth[..., 5] / 2
    positive = inside & (from_top.norm(dim=-1) < _MAX_DISTANCE)
    bins, residuals = encode_heading(truth[..., 6])

    num_classes = found.class_logits.shape[-1]
    targets = F.one_hot(classes, num_classes) * (centreness(found.positions.detach(), truth) * positive)[..., None]
    class_errors = F.binary_cross_entropy_with_logits(found.class_logits, targets, reduction="none")
    bin_errors = F.cross_entropy(found.bin_logits.transpose(1, 2), bins, reduction="none")
    corners = box_corners(found.boxes(bins).flatten(0, 1)).unflatten(0, bins.shape)
    true_corners = box_corners(truth.flatten(0, 1)).unflatten(0, bins.shape)
    seed_inside, seed_truth, _ = _assign(found.seeds, boxes, labels, _SEED_MARGIN)
    return {
        "centreness_loss": _mean(class_errors, positive | ~inside) / num_classes,
        # As published, this target is not detached, so it also pulls on the shift.
        "centre_loss": _mean(_smooth_l1(found.offsets, truth[..., :3] - found.positions), positive),
        "size_loss": _mean(_smooth_l1(found.half_sizes, truth[..., 3:6] / 2), positive),
        "bin_loss": _mean(bin_errors, positive),
        "residual_loss": _mean(_smooth_l1(found.residuals_at(bins), residuals), positive),
        "corner_loss": _mean(_smooth_l1(corners, true_corners), positive),
        "shift_loss": _mean(_smooth_l1(found.shifts, seed_truth[..., :3] - found.seeds), seed_inside),
        "positives": positive.sum() / len(boxes),
    }


def centreness(points: Tensor, boxes: Tensor) -> Tensor:
    """1 at a box's centre, falling to 0 at its faces."""
    distances = to_box_frame(points, boxes).abs()
    halves = boxes[..., 3:6] / 2
    return ((halves - distances).clamp(min=0) / (halves + distances)).prod(dim=-1) ** (1 / 3)


def _assign(
    points: Tensor, boxes: Sequence[Tensor], labels: Sequence[Tensor], margin: float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """For points (B, N, 3): whether each is in a box, and the first such box and its label, or else stand-ins."""
    # As published, a grown box is lowered too, so all the height that it gains is below it.
    raised = points + constant([0, 0, margin], points)
    assigned = []
    truth = []
    classes = []
    for cloud, its_boxes, its_labels in zip(raised, boxes, labels, strict=True):
        inside = points_in_boxes(cloud, its_boxes, margin)
        # A last box that holds every point saves a special case for clouds that have none.
        first = F.pad(inside.byte(), (0, 1), value=1).argmax(dim=1)
        padded = F.pad(its_boxes, (0, 0, 0, 1), value=1.0)
        assigned.append(first < len(its_boxes))
        truth.append(padded[first])
        classes.append(F.pad(its_labels, (0, 1))[first])
    return torch.stack(assigned), torch.stack(truth), torch.stack(classes)


def _smooth_l1(predicted: Tensor, target: Tensor) -> Tensor:
    return F.smooth_l1_loss(predicted, target, reduction="none")


def _mean(errors: Tensor, counted: Tensor) -> Tensor:
    """The sum of the counted candidates' errors (B, N, ...), over their number in the whole step."""
    return global_mean((errors.reshape(*counted.shape, -1).sum(dim=-1) * counted).sum(), counted.sum())
