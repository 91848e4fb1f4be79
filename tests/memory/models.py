"""Small models with the habits that the planner must notice."""

import torch
from torch import nn


class Stack(nn.Module):
    """Blocks that widen each row eightfold inside, so that recomputing them saves much."""

    def __init__(self, layers=4, width=32, inner="plain", picks_rows=False):
        super().__init__()
        middle = dict(plain=nn.Identity, norm=nn.BatchNorm1d, dropout=lambda _: nn.Dropout(0.5), counter=Counter)[inner]
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 8 * width), middle(8 * width), nn.GELU(), nn.Linear(8 * width, width))
            for _ in range(layers)
        )
        self.picks_rows = picks_rows

    def forward(self, batch):
        x = batch.flatten(0, 1)
        if self.picks_rows:
            x = x[torch.from_numpy(x[:, 0].numpy() > -100)]
        for block in self.blocks:
            x = x + block(x)
        return x.square().mean()


class ThawedLate(Stack):
    def set_epoch(self, epoch):
        self.blocks[:3].requires_grad_(epoch >= 3)


class Tied(Stack):
    def __init__(self):
        super().__init__()
        self.blocks[1][0].weight = self.blocks[0][0].weight


class Counter(nn.Module):
    """Replaying it would count twice."""

    def __init__(self, _width):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x.tanh()


class Square(nn.Sequential):
    """layers * width ** 2 parameters."""

    def __init__(self, layers, width):
        super().__init__(*(nn.Linear(width, width, bias=False) for _ in range(layers)))

    def forward(self, batch):
        return super().forward(batch).mean()


def reads_its_weights():
    model = Stack()
    if model.blocks[0][0].weight.is_meta:
        raise ValueError("As transformers' from_pretrained does.")
    return model


class Rows(torch.utils.data.Dataset):
    def __init__(self, rows=256, width=32):
        self.shape = rows, width

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.randn(self.shape, generator=torch.Generator().manual_seed(index))


def values(rows=256, batch=4, engine=None, **model):
    return dict(
        model=dict(type="tests.memory.models:Stack", **model),
        data=dict(train=dict(type="tests.memory.models:Rows", rows=rows), batch_size_per_rank=batch),
        engine=dict(backend="torch") | (engine or {}),
        train=dict(steps=2, tensorboard=False),
    )
