"""A loop that shares out its own batches, and lets the engine call the model. Run it alone, or under any launcher."""

import torch
import torch.distributed as dist
from torch import nn

import zerotrain


class Regressor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.layers(x), x.sum(1, keepdim=True).sin())


torch.manual_seed(0)
engine = zerotrain.wrap(Regressor, engine=dict(backend="torch", zero=3), optimizer=dict(type="adamw", lr=0.02))
for _ in range(100):
    batch = torch.randn(64, 4)
    shares = batch.chunk(dist.get_world_size())
    engine.forward(shares[dist.get_rank()])
    engine.backward()
    result = engine.step(clip_norm=1.0)
weights = engine.state_dict()
if dist.get_rank() == 0:
    torch.save(weights, "regressor.pth")
    print(f"last loss {result.loss:.4f}")
engine.close()
