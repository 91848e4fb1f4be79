"""The three losses of one frame."""

import torch
from torch import Tensor
from torch.nn import functional as F

from zerotrain.perception.ops.sync_free import true_indices
from zerotrain.recipes.pointpillars.anchors import IGNORED, encode
from zerotrain.recipes.pointpillars.network import AnchorOutputs

_FOCAL_ALPHA = 0.25
_FOCAL_GAMMA = 2
_BOX_WEIGHT = 2.0
_DIRECTION_WEIGHT = 0.2


def frame_losses(
    outputs: AnchorOutputs, anchors: Tensor, matches: Tensor, boxes: Tensor, labels: Tensor, positives: int
) -> dict[str, Tensor]:
    """Sums over the frame's anchors, divided by `positives`, which is how many of them have a box."""
    positive = true_indices(matches >= 0, positives)
    targets = torch.zeros_like(outputs.class_logits)
    targets[positive, labels[matches[positive]]] = targets.new_ones(())  # a plain 1 would be copied from the host
    class_loss = (_focal(outputs.class_logits, targets).sum(dim=1) * (matches != IGNORED)).sum()

    true_deltas, directions = encode(boxes[matches[positive]], anchors[positive])
    errors = outputs.deltas[positive] - true_deltas
    errors = torch.cat([errors[:, :6], errors[:, 6:].sin()], dim=1)
    box_loss = F.smooth_l1_loss(errors, torch.zeros_like(errors), beta=1 / 9, reduction="sum")
    direction_loss = F.cross_entropy(outputs.direction_logits[positive], directions, reduction="sum")

    count = max(positives, 1)
    return {
        "class_loss": class_loss / count,
        "box_loss": _BOX_WEIGHT * box_loss / count,
        "direction_loss": _DIRECTION_WEIGHT * direction_loss / count,
        "positives": anchors.new_full((), positives),
    }


def _focal(logits: Tensor, targets: Tensor) -> Tensor:
    balance = torch.where(targets > 0, _FOCAL_ALPHA, 1 - _FOCAL_ALPHA)
    errors = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return balance * (logits.sigmoid() - targets) ** _FOCAL_GAMMA * errors
