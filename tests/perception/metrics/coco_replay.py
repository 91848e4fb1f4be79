"""A model whose predictions are those of a COCO results file."""

import json
from pathlib import Path

import numpy as np
import torch
from pycocotools import mask as masks
from torch import nn


class Replay(nn.Module):
    def __init__(self, results):
        super().__init__()
        self.results = json.loads(Path(results).read_text())
        self.layer = nn.Linear(2, 1)

    def forward(self, batch):
        return {"loss": self.layer(batch["pixel_size"]).square().mean()}

    def predict(self, batch):
        return [self.replay(json.loads(truth)) for truth in batch["truth"]]

    def replay(self, truth):
        image = truth["image"]
        categories = [category for category, _ in truth["categories"]]
        results = [result for result in self.results if result["image_id"] == image["id"]]
        decoded = np.array([masks.decode(result["segmentation"]) for result in results], dtype=bool)
        return {
            "labels": torch.tensor([categories.index(result["category_id"]) for result in results]),
            "scores": torch.tensor([result["score"] for result in results], dtype=torch.float64),
            "masks": torch.from_numpy(decoded.reshape(-1, image["height"], image["width"])),
        }
