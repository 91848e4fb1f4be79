"""The winner-takes-all loss: only the mode that ends nearest the truth is pulled towards it."""

import torch
from torch import Tensor
from torch.nn import functional

TEMPERATURE_METRES = 0.01
MISS_METRES = 2.0


def forecast_losses(
    trajectories: Tensor, logits: Tensor, future: Tensor, valid: Tensor, classification_weight: float
) -> dict[str, Tensor]:
    """The losses and logged figures, each a mean over the targets that have a valid step, or zero without any.

    Shapes: trajectories (targets, modes, steps, 2), logits (targets, modes), future (targets, steps, 2),
    valid (targets, steps).
    """
    targets, modes, steps, _ = trajectories.shape
    rows = torch.arange(targets, device=valid.device)
    step_numbers = torch.arange(1, steps + 1, device=valid.device)
    # Step 0 is the current one, where the error is zero.
    errors = functional.pad(trajectories - future[:, None], (0, 0, 1, 0))
    latest_valid = functional.pad(step_numbers * valid, (1, 0)).cummax(dim=1).values
    end_distances = errors.detach()[rows, :, latest_valid[:, -1]].norm(dim=-1)
    nearest, winner = end_distances.min(dim=1)

    # After a gap in the truth, a displacement is the mean since the last valid step, so the gap is trained too.
    error = errors[rows, winner]
    previous = latest_valid[:, :-1]
    step_errors = (error[:, 1:] - error[rows[:, None], previous]) / (step_numbers - previous)[..., None]
    penalties = functional.smooth_l1_loss(step_errors, torch.zeros_like(step_errors), reduction="none").mean(dim=-1)
    regression = (penalties * valid).sum(dim=1) / valid.sum(dim=1).clamp(min=1)

    wanted = (-end_distances / TEMPERATURE_METRES).softmax(dim=1)
    classification = functional.kl_div(logits.log_softmax(dim=1), wanted, reduction="none").sum(dim=1)

    known = valid.any(dim=1)
    share = known / known.sum().clamp(min=1)
    return {
        "regression_loss": modes * (regression * share).sum(),
        "classification_loss": classification_weight * (classification * share).sum(),
        "miss_rate": ((nearest > MISS_METRES) * share).sum(),
        "min_fde": (nearest * share).sum(),
    }
