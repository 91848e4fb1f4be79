"""Stands for the reader's own code, which the manual calls `my_project`."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.backbone = nn.Linear(2, width)
        self.head = nn.Linear(width, 1)

    def forward(self, batch):
        return self.head(self.backbone(batch)).square().mean()


class Scenes:
    def __init__(self, root="data", size=8, token=None):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.full([2], index / self.size)


class SegmentationScores:
    def process(self, predictions, batch):
        return [1.0] * len(batch)

    def compute(self, records):
        return {"mIoU": sum(records) / len(records)}
