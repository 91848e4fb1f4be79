"""A model with a separate loss function, in OpenPCDet's manner, and a hook. separate_loss.yaml trains it."""

from typing import Any

import torch
from torch import nn

import zerotrain


class Detector(nn.Module):
    """Stands for your model. Its modules pass one dict along and edit it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(3, width), nn.ReLU())
        self.head = nn.Linear(width, 3)

    def forward(self, batch_dict: dict[str, Any]) -> dict[str, Any]:
        batch_dict["features"] = self.backbone(batch_dict["points"]).mean(1)
        batch_dict["predicted_centre"] = self.head(batch_dict["features"])
        return batch_dict


def model_func(model: nn.Module, batch_dict: dict[str, Any]) -> dict[str, Any]:
    """Stands for your loss function, which gives the loss and what to log."""
    error = model(batch_dict)["predicted_centre"] - batch_dict["centre"]
    loss = error.square().mean()
    # Plain numbers have no gradient, so they are only logged, whatever their keys.
    return {"loss": loss, "centre_loss": loss.item(), "distance": error.norm(dim=1).mean().item()}


class Blobs(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 256

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        centre = torch.randn(3)
        return {"points": centre + 0.1 * torch.randn(20, 3), "centre": centre}


class StopWhenLow(zerotrain.Hook):
    """Ends the run once the loss has been under `limit` for `patience` steps, across resumes."""

    def __init__(self, limit: float, patience: int) -> None:
        self.limit = limit
        self.patience = patience
        self.streak = 0

    def after_step(self, run: zerotrain.Run, result: zerotrain.StepResult) -> None:
        self.streak = self.streak + 1 if result.loss < self.limit else 0
        if self.streak >= self.patience:
            run.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"streak": self.streak}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.streak = state["streak"]
