"""Models whose path through their weights, or between device and host, is the trap."""

import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.contract.models import BATCH, WIDTH, Samples, block, norm_block


def squared_error(output, batch):
    return (output[:, 0] - batch["y"]).square().mean()


class GatheredWeights(nn.Module):
    """With a `guest`, it calls that module in the middle of its own forward, and hands it one of its weights."""

    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, guest=None, marked=None):
        held = self.after.weight
        x = self.before(x).tanh()
        if guest:
            x = x + marked * guest(x, held)
        return F.linear(x, held, self.after.bias)


class Guest(nn.Linear):
    def forward(self, x, lent):
        return super().forward(x @ lent)


class Surprising(nn.Module):
    """All ranks take one path until it is replayed. Then single samples leave it, in a new way each time."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = GatheredWeights(), block(), block()
        self.guest, self.head = Guest(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, batch):
        index = batch["index"].tolist()

        def marked(sample):
            return (batch["index"] == sample).float()[:, None]

        x = self.a(batch["x"], self.guest if BATCH + 7 in index else None, marked(BATCH + 7))
        if 3 * BATCH + 1 in index:
            x = x + marked(3 * BATCH + 1) * self.c(x)
        x = self.c(x + self.b(x))
        if 5 * BATCH + 11 in index:
            x = x + marked(5 * BATCH + 11) * (x @ self.b[0].weight[:WIDTH])
        return squared_error(self.head(x), batch)


class LateNorm(nn.Module):
    """A branch with BatchNorm that only one rank takes, and only once the path without it is being replayed."""

    def __init__(self):
        super().__init__()
        self.trunk, self.rare, self.shared, self.head = block(), norm_block(), norm_block(), nn.Linear(WIDTH, 1)

    def forward(self, batch):
        x, rare = self.trunk(batch["x"]).tanh(), (batch["index"] >= 2 * BATCH) & (batch["place"] < 4)
        if rare.any():
            x = x.index_put((rare,), self.rare(x[rare]))
        return squared_error(self.head(self.shared(x)), batch)


class Experts(nn.Module):
    """A tenth of it is modules too small for a unit each. A sample picks one, and the model checkpoints each layer."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(20)) for _ in range(3))
        self.head = nn.Sequential(nn.Linear(WIDTH, 3500), nn.Linear(3500, 1))

    def forward(self, batch):
        def routed(layer, x):
            return torch.stack([layer[i * 37 % len(layer)](row) for i, row in zip(index, x, strict=True)]).tanh()

        x, index = batch["x"], batch["index"].tolist()
        for layer in self.layers:
            x = x + checkpoint(routed, layer, x, use_reentrant=False)
        return squared_error(self.head(x), batch)


class Pause(torch.autograd.Function):
    """Work whose backward pass takes a while."""

    @staticmethod
    def forward(ctx, x, seconds):
        ctx.seconds = seconds
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(ctx.seconds)
        return gradient, None


class HostLoss(nn.Module):
    """One head's loss is computed on the CPU: quicker than the other head's on the first rank, and slower elsewhere."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 1)

    def forward(self, batch):
        on_device = Pause.apply(self.first(batch["x"]), 0.01)
        on_host = Pause.apply(self.second(batch["x"]).cpu(), 0.03 * bool(batch["place"][0]))
        return {"loss_device": squared_error(on_device, batch), "loss_host": (on_host - 3).square().mean()}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.head = nn.LSTM(WIDTH, 5), nn.GRU(5, 4), nn.Linear(4, 1)

    def forward(self, batch):
        self.lstm.flatten_parameters()
        self.gru.flatten_parameters()
        steps = torch.stack([batch["x"], batch["x"].cos()])
        return squared_error(self.head(self.gru(self.lstm(steps)[0])[0][-1]), batch)


class ExpandedSamples(Samples):
    def collate(self, samples):
        batch = torch.utils.data.default_collate(samples)
        return batch | {"x": batch["x"][:, :1].expand(-1, WIDTH)}


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = block()

    def forward(self, x, scale):
        x = x + x.mean(1, keepdim=True) * scale
        return x + self.mlp(x)


class Sequences(nn.Module):
    """Each sample becomes a sequence that is longer than a tile, and ends in the middle of one."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList([Mixing(), Mixing()])

    def forward(self, batch):
        places = torch.linspace(-1, 1, 1400, device=batch["x"].device)[:, None]
        x = self.embed(batch["x"])[:, None] * places.cos() + places
        for layer in self.blocks:
            x = layer(x, scale=places)
        return squared_error(x.mean(1), batch)
