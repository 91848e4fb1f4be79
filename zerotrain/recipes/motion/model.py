"""An mmTransformer-style forecaster (Liu et al., "Multimodal Motion Prediction with Stacked Transformers", 2021)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from zerotrain.errors import InputError
from zerotrain.perception.datasets.waymo import FUTURE_STEPS
from zerotrain.recipes.motion.layers import (
    POSITION_WIDTH,
    UNIT_METRES,
    HistoryStage,
    MapStage,
    SocialStage,
    feed_forward,
    join_to_modes,
    mlp,
)
from zerotrain.tensors.floats import full_precision

TEMPERATURE_METRES = 0.01
MISS_METRES = 2.0


class MotionTransformer(nn.Module):
    """Predicts `modes` scored paths for the first agent of each view. `depth` is the layers in each of five stacks."""

    def __init__(
        self,
        future_steps: int = FUTURE_STEPS,
        modes: int = 6,
        width: int = 128,
        heads: int = 2,
        depth: int = 2,
        classification_weight: float = 1.0,
    ) -> None:
        super().__init__()
        if not 1 <= future_steps <= FUTURE_STEPS:
            raise InputError(f"model.future_steps is {future_steps}. Use 1 to {FUTURE_STEPS}, the steps in a scene.")
        for name, value in {"modes": modes, "width": width, "heads": heads, "depth": depth}.items():
            if value < 1:
                raise InputError(f"model.{name} is {value}. Use 1 or more.")
        if width % heads:
            raise InputError(f"model.width is {width}, which {heads} heads cannot share. Use a multiple of {heads}.")
        if classification_weight < 0:
            raise InputError(f"model.classification_weight is {classification_weight}. Use 0 or more.")
        self.future_steps = future_steps
        self.heads = heads
        self.classification_weight = classification_weight
        self.position = mlp(2, POSITION_WIDTH, POSITION_WIDTH)
        self.history = HistoryStage(width, heads, depth, modes)
        self.map = MapStage(width, heads, depth)
        self.social = SocialStage(width, heads, depth, modes)
        self.path_head = nn.Sequential(*mlp(2 * width, 2 * width, width), nn.Linear(width, 2 * future_steps))
        self.score_head = nn.Sequential(*feed_forward(2 * width), nn.Linear(2 * width, width), nn.Linear(width, 1))

        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
        # As large as what the layers add to them. At length 1, all six modes come out nearly the same.
        nn.init.orthogonal_(self.history.queries.weight, gain=width**0.5)

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        trajectories, logits = self._forecast(batch)
        future = batch["future"][:, : self.future_steps]
        valid = batch["future_valid"][:, : self.future_steps]
        with full_precision(logits):
            return forecast_losses(trajectories, logits, future, valid, self.classification_weight)

    def loss_weight(self, batch: Mapping[str, Any]) -> int:
        """The number of targets with some known future."""
        return int(batch["future_valid"][:, : self.future_steps].any(dim=1).sum())

    def predict(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """`trajectories` (views, modes, steps, 2) in each target's frame, and `scores` (views, modes) that sum to 1."""
        trajectories, logits = self._forecast(batch)
        return {"trajectories": trajectories, "scores": logits.softmax(dim=-1)}

    def geometry_settings(self) -> dict[str, Any]:
        return {"heads": self.heads}

    def _forecast(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        position = self.position(batch["position"] / UNIT_METRES)
        proposals = self.history(batch["history"], position)
        proposals = self.map(proposals, batch["lanes"], batch["lane_valid"])
        social = self.social(proposals, position, batch["agent_valid"])
        features = join_to_modes(social[:, 0], proposals[:, 0])
        displacements = self.path_head(features).float().unflatten(-1, (-1, 2))
        return displacements.cumsum(dim=2), self.score_head(features).float().squeeze(-1)


def forecast_losses(
    trajectories: Tensor, logits: Tensor, future: Tensor, valid: Tensor, classification_weight: float
) -> dict[str, Tensor]:
    """The winner-takes-all loss: only the mode that ends nearest the truth is pulled towards it.

    Each loss and logged figure is a mean over the targets that have a valid step, or zero without any.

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
