"""What the catalogue says of an architecture, and how that becomes a model that returns its loss."""

import dataclasses
import pkgutil
import random
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import nn


def seed(number):
    """The speech models draw their masks from numpy."""
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def tensors_in(output):
    if isinstance(output, Mapping | list | tuple):
        parts = output.values() if isinstance(output, Mapping) else output
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [output] if isinstance(output, torch.Tensor) else []


@dataclasses.dataclass(frozen=True)
class Task:
    """`batch()` draws from torch's generator. `loss` and `predict` take the network and a batch."""

    batch: Callable
    loss: Callable
    predict: Callable


class Trainee(nn.Module):
    def __init__(self, net, task):
        super().__init__()
        self.net, self.task = net, task

    def forward(self, batch):
        return self.task.loss(self.net, batch)

    def predict(self, batch):
        return torch.cat([tensor.flatten().float() for tensor in tensors_in(self.task.predict(self.net, batch))])


@dataclasses.dataclass(frozen=True)
class Architecture:
    """`source` is a "module:name", so that listing the catalogue imports no library. `make` is given what it names."""

    name: str
    family: str
    source: str
    make: Callable
    task: Task

    @property
    def library(self):
        return self.source.partition(":")[0].partition(".")[0]

    def load(self):
        return pkgutil.resolve_name(self.source)

    def build(self):
        """The same model at every call and on every rank."""
        source = self.load()
        seed(0)
        model = Trainee(self.make(source), self.task)
        # Many blocks begin behind a weight of zero or so, which would hide their gradients from so short a run.
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
        return model.train()

    def batch(self, step, rank):
        """It also seeds the forward pass that follows."""
        seed(1 + 100 * step + rank)
        return self.task.batch()
