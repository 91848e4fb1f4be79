"""A plain training script, moved to zerotrain with four lines. Run it alone, or under torchrun for several ranks."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import zerotrain

torch.manual_seed(0)
points = torch.randn(500, 2)
loader = DataLoader(TensorDataset(points, (points.prod(1) > 0).long()), batch_size=64, shuffle=True)
model = nn.Sequential(nn.Linear(2, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
criterion = nn.CrossEntropyLoss()

optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
engine = zerotrain.wrap(model, engine=dict(zero=3), optimizer=optimizer)
loader = engine.prepare(loader)
for _ in range(5):
    for x, y in loader:
        optimizer.zero_grad()
        engine.backward(criterion(model(x), y))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

torch.save(model.state_dict(), "weights.pth")
