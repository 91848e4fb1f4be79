"""Trains objects built in Python. Run it alone, or with: torchrun --nproc_per_node 2 examples/from_python.py"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import zerotrain


class Regressor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, batch: list[torch.Tensor]) -> torch.Tensor:
        x, y = batch
        return nn.functional.mse_loss(self.layers(x), y)


torch.manual_seed(0)
x = torch.randn(512, 4)
y = x.sum(1, keepdim=True).sin()
config = dict(
    model=Regressor(),
    data=dict(train=TensorDataset(x[:448], y[:448]), val=TensorDataset(x[448:], y[448:]), batch_size=64),
    optimizer=dict(type="adamw", lr=0.02),
    engine=dict(backend="torch", zero=3),
    train=dict(epochs=20, log_every=70),
)
result = zerotrain.train(config)
print(f"validation loss {result.scores['loss']:.4f}")
