"""The model and the data of the stored runs. A change here would change their results."""

import torch
from torch import nn


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))

    def forward(self, rows):
        return (super().forward(rows)[:, 0] - rows.sum(dim=1)).square().mean()


def rows(count):
    return list(torch.arange(4.0 * count).square().sin().view(count, 4))
