"""Small models that each set a trap for a ZeRO engine. A batch has 12 samples, so 2 and 3 ranks divide it."""

import dataclasses
from collections import namedtuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

BATCH = 12
WIDTH = 7


class Samples(torch.utils.data.Dataset):
    def __init__(self, count=5 * BATCH, shift=0.0):
        generator = torch.Generator().manual_seed(1)
        self.x = torch.randn(count, WIDTH, generator=generator) + shift
        self.y = torch.randn(count, generator=generator)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return {"x": self.x[i], "y": self.y[i], "index": i, "place": i % BATCH}


class Clouds(torch.utils.data.Dataset):
    """Point sets of very different sizes. `sizes` are by place in the batch."""

    def __init__(self, sizes, shift=0.0):
        self.sizes, self.shift = sizes, shift

    def __len__(self):
        return 5 * BATCH

    def __getitem__(self, i):
        generator = torch.Generator().manual_seed(i)
        points = torch.randn(self.sizes[i % BATCH], WIDTH + 1, generator=generator)
        return points[:, :-1] + self.shift, points[:, -1], torch.full((len(points),), i % BATCH)

    def collate(self, samples):
        return dict(zip(["x", "y", "place"], map(torch.cat, zip(*samples, strict=True)), strict=True))


def block(width=WIDTH):
    return nn.Sequential(nn.Linear(width, 13), nn.Tanh(), nn.Linear(13, width))


class Odd(nn.Module):
    """Sizes that no rank count divides, with tied, frozen, unused, scalar and borrowed weights."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList([block(), block(), block()])
        self.blocks[1][0].requires_grad_(False)
        self.blocks[2][2].weight = self.blocks[0][2].weight
        self.norm = nn.LayerNorm(WIDTH)
        self.unused = nn.Linear(5, 3)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.head = nn.Linear(WIDTH, 1)

    def predict(self, batch):
        x = self.first(batch["x"])
        for layer in self.blocks:
            x = x + layer(x)
        x = F.linear(self.norm(x), self.first.weight)
        return self.head(x)[:, 0] * self.gain

    def forward(self, batch):
        error = self.predict(batch) - batch["y"]
        return {"loss_square": error.square().mean(), "loss_parts": [error.mean(), 0.1 * error.tanh().mean()], "n": 1.0}


class ChannelsLast(nn.Module):
    """Its gradients come in other strides than its weights', from a convolution and from a transpose."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(WIDTH, 4, 3).to(memory_format=torch.channels_last)
        self.mix = nn.Parameter(torch.randn(2, 4))

    def forward(self, batch):
        # A ramp from -1 to 1 would leave the kernel's centre a gradient of rounding noise, which Adam blows up.
        image = (batch["x"][:, :, None, None] * torch.linspace(-1, 2, 16).view(4, 4).to(batch["x"])).tanh()
        features = self.conv(image.contiguous(memory_format=torch.channels_last)).mean((2, 3))
        return ((features[:, :, None] * self.mix.t()).sum((1, 2)) - batch["y"]).square().mean()


class Branching(nn.Module):
    """Which modules a sample meets depends on its place in the batch, and so on the rank."""

    def __init__(self, mode):
        super().__init__()
        self.mode = mode
        self.trunk, self.a, self.b, self.head = block(), block(), block(), nn.Linear(WIDTH, 1)

    def route(self, place):
        return {
            "heads": [self.a] if place < 6 else [self.b],
            "skip": [self.a, self.b] if place < 3 else [self.b],
            "repeat": [self.a] * (0 if place < 6 else 3),
            "order": [self.a, self.b] if place < 4 else [self.b, self.a],
            "second_micro_batch": [self.a] if place == 3 else [],
            "no_targets": [self.a] if place < 6 else None,
        }[self.mode]

    def forward(self, batch):
        total = torch.zeros(())
        for x, y, place in zip(self.trunk(batch["x"]), batch["y"], batch["place"].tolist(), strict=True):
            if (route := self.route(place)) is not None:
                for module in route:
                    x = module(x)
                total = total + (self.head(x)[0] - y).square() * (10 if place >= 6 else 1)
        return total / len(batch["y"])


def norm_block():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH), nn.Tanh())


class Pointwise(nn.Module):
    """The loss is a mean over points, which is NaN where there are none. Only the first samples meet `rare`."""

    def __init__(self, norms=False):
        super().__init__()
        make = norm_block if norms else block
        self.trunk, self.rare, self.shared, self.head = make(), make(), make(), nn.Linear(WIDTH, 1)

    def loss_weight(self, batch):
        return len(batch["y"])

    def forward(self, batch):
        x, rare = self.trunk(batch["x"]), batch["place"] < 3
        if rare.any():
            x = x.index_put((rare,), self.rare(x[rare]).to(x.dtype))
        return (self.head(self.shared(self.shared(x)))[:, 0] - batch["y"]).square().mean()


class RawNorm(nn.Module):
    """BatchNorm on large values, where a running mean kept in half precision stalls."""

    def __init__(self):
        super().__init__()
        self.norm, self.body, self.head = nn.BatchNorm1d(WIDTH, momentum=0.001), block(), nn.Linear(WIDTH, 1)
        self.norm.running_mean.fill_(40.0)

    def forward(self, batch):
        return (self.head(self.body(self.norm(batch["x"])))[:, 0] - batch["y"]).square().mean()


class Noisy(nn.Module):
    """Dropout and BatchNorm in a module that is used twice. With `own`, the model does its own checkpointing."""

    def __init__(self, own=False):
        super().__init__()
        self.own = own
        self.first, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.body = nn.Sequential(nn.Dropout(0.3), norm_block() if not own else block(), nn.Dropout(0.3))

    def forward(self, batch):
        x = self.first(batch["x"])
        for _ in range(2):
            x = x + (checkpoint(self.body, x, use_reentrant=False) if self.own else self.body(x))
        return (self.head(x)[:, 0] - batch["y"]).square().mean()


@dataclasses.dataclass
class Features:
    values: torch.Tensor


class Slotted:
    __slots__ = ("values",)

    def __init__(self, values):
        self.values = values


class Rewrap(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.body = kind, block()

    def forward(self, features):
        return self.kind(self.body(features.values))


class EditInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = block()

    def forward(self, shared):
        shared["values"] = self.body(shared["values"])
        shared["values"].add_(1.0)


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.head = Rewrap(Slotted), Rewrap(Features), EditInPlace(), nn.Linear(WIDTH, 1)

    def forward(self, batch):
        shared = {"values": self.b(self.a(Features(batch["x"]))).values}
        self.c(shared)
        return (self.head(shared["values"])[:, 0] - batch["y"]).square().mean()


Pair = namedtuple("Pair", "left right")


class Movable:
    def __init__(self, values):
        self.values = [values]

    def to(self, device):
        return Movable(self.values[0].to(device))


class NestedSamples(Samples):
    def collate(self, samples):
        batch = torch.utils.data.default_collate(samples)
        x = batch["x"]
        return {"y": batch["y"], "nested": [Pair(Features(x), {"deep": Movable(x)})]}


class Coordinates(nn.Module):
    """Reports how far the batch, and a kept layer's output, are from fp32 arithmetic on the same weights."""

    def __init__(self):
        super().__init__()
        self.embed, self.body, self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH)), block(), nn.Linear(WIDTH, 1)

    def forward(self, batch):
        pair = batch["nested"][0]
        x, same = pair.left.values, pair.right["deep"].values[0]
        embedded = self.embed(x)
        with torch.autocast(x.device.type, enabled=False):
            exact = F.linear(x.float(), self.embed[0].weight.float(), self.embed[0].bias.float())
        hidden = self.body(embedded / 70)
        return {
            "loss": (self.head(hidden)[:, 0] - batch["y"]).square().mean(),
            "batch_bits": float(min(torch.finfo(x.dtype).bits, torch.finfo(same.dtype).bits)),
            "hidden_bits": float(torch.finfo(hidden.dtype).bits),
            "embedding_error": (embedded - exact).abs().max(),
        }


class Poisoned(nn.Module):
    """Sample 13 makes the loss NaN. Sample 47 leaves the loss finite, and makes a gradient infinite."""

    def __init__(self):
        super().__init__()
        self.body, self.head = block(), nn.Linear(WIDTH, 1)

    def forward(self, batch):
        output = self.head(self.body(batch["x"]))[:, 0]
        loss = (output - batch["y"]).square().mean()
        if 47 in batch["index"]:
            loss = loss + (output[0] - output[0].detach()).float().sqrt()
        return {
            "loss_fit": loss,
            "loss_extra": torch.tensor(torch.nan if 13 in batch["index"] else 0.0).requires_grad_(),
        }


class Ordered:
    """A score that changes if any sample is dropped, repeated or out of order."""

    def process(self, predictions, batch):
        return list(zip(batch["index"].tolist(), predictions.tolist(), strict=True))

    def compute(self, records):
        return {"score": sum((n + 1) * (index + value) for n, (index, value) in enumerate(records))}
