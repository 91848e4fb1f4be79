"""Models and an optimizer for which the trap is what gets updated, and how."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.contract.models import BATCH, WIDTH, block
from tests.contract.paths import squared_error


class Idling(nn.Module):
    """Each part is idle in its own way, but for `muted`, which is used and has a gradient of zero."""

    def __init__(self):
        super().__init__()
        self.trunk, self.head = block(), nn.Linear(WIDTH, 1)
        self.never, self.teacher, self.logged, self.muted = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.some_steps, self.one_sample, self.half_used = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, batch):
        x, step = self.trunk(batch["x"]), int(batch["index"][0]) // BATCH
        with torch.no_grad():
            taught = self.teacher(batch["x"])
        x = x + 0 * self.muted(x) + F.linear(x, self.half_used.weight)
        if step in (1, 4):
            x = x + self.some_steps(x)
        # In the first rank's first micro-batch, and later in the last rank's last.
        if (chosen := (batch["index"] == 0) | (batch["index"] == 4 * BATCH - 1)).any():
            x = x + chosen[:, None] * self.one_sample(x)
        loss = squared_error(self.head(x), batch) + (x - taught).square().mean()
        return {"loss": loss, "size": self.logged(x).abs().mean()}


class Switched(nn.Module):
    """The backbone and one bias can be frozen. If it is built `frozen`, no engine expects them to train."""

    def __init__(self, frozen):
        super().__init__()
        self.backbone, self.neck, self.head = nn.Sequential(block(), block()), block(), nn.Linear(WIDTH, 1)
        self.let_train(not frozen)

    def let_train(self, trains):
        self.backbone.requires_grad_(trains)
        self.neck[0].bias.requires_grad_(trains)

    def forward(self, batch):
        return squared_error(self.head(self.neck(self.backbone(batch["x"]))), batch)


class Staged(Switched):
    """They train in `epochs` only."""

    def __init__(self, epochs, frozen):
        super().__init__(frozen)
        self.epochs = epochs

    def set_epoch(self, epoch):
        self.let_train(epoch in self.epochs)


class Tabled(nn.Module):
    """Nearly all of it is a frozen table."""

    TABLE_BYTES = 4 * WIDTH * 2**14

    def __init__(self):
        super().__init__()
        self.trunk, self.head = block(), nn.Linear(WIDTH, 1)
        self.table = nn.Linear(WIDTH, 2**14, bias=False).requires_grad_(False)

    def forward(self, batch):
        return squared_error(self.head(self.table(self.trunk(batch["x"]))[:, :WIDTH]), batch)


class Even(nn.Module):
    """Matrices of one size, which two or three ranks can share evenly."""

    SHAPES = [(512, WIDTH)] * 6

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, rows, bias=False) for rows, _ in self.SHAPES)

    def forward(self, batch):
        return squared_error(sum(layer(batch["x"]) for layer in self.layers), batch)


class Unknown(torch.optim.NAdam):
    """Nothing says that a subclass is element-wise too."""


class Normalised(torch.optim.SGD):
    """It divides by the norm of all gradients."""

    def step(self, closure=None):
        gradients = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        torch._foreach_div_(gradients, torch.nn.utils.get_total_norm(gradients))
        super().step()


class Talking(torch.optim.SGD):
    """It averages the gradients itself."""

    def step(self, closure=None):
        for weight in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            torch.distributed.all_reduce(weight.grad)
        super().step()


class RowWise(torch.optim.Optimizer):
    """A user's own class. It needs each tensor whole, and keeps a value per row, a scalar and a Python number.

    Beside the weights' states it counts all its steps, for a warm-up.
    """

    def __init__(self, params, lr=0.03, memory=0.8, weight_decay=0.0):
        super().__init__(params, dict(lr=lr, memory=memory, weight_decay=weight_decay))

    @torch.no_grad()
    def step(self, closure=None):
        calls = self.state["calls"] = self.state.get("calls", 0) + 1
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                rows = weight.grad.reshape(len(weight) if weight.dim() > 1 else 1, -1)
                if not (state := self.state[weight]):
                    state.update(count=0, rows=rows.new_zeros(len(rows), 1), first_norm=weight.norm())
                state["count"] += 1
                state["rows"].lerp_(rows.square().mean(1, keepdim=True), 1 - group["memory"])
                size = (state["rows"] / (1 - group["memory"] ** state["count"])).sqrt() + 1e-3
                update = (rows / size).view_as(weight) + group["weight_decay"] * weight
                trust = (weight.norm() + state["first_norm"] + 0.1) / (update.norm() + 1)
                weight.sub_(group["lr"] * calls / (calls + 1) * trust * update)


def two_groups(model, kind, **arguments):
    """An optimizer as a user builds it. It leaves the head out, so the head must not move."""
    rest = [parameter for name, parameter in model.named_parameters() if not name.startswith("head.")]
    vectors = dict(params=[p for p in rest if p.dim() < 2], lr=0.02, weight_decay=0.0, betas=(0.7, 0.9))
    return getattr(torch.optim, kind)([dict(params=[p for p in rest if p.dim() >= 2]), vectors], **arguments)


class Discriminator(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Sequential(block(), nn.Linear(WIDTH, 1))

    def forward(self, batch):
        return F.softplus(-self.score(batch["real"])).mean() + F.softplus(self.score(batch["fake"])).mean()


class Generator(nn.Module):
    """Its loss goes through a discriminator that is no part of it."""

    def __init__(self, discriminator):
        super().__init__()
        self.draw, self.judges = block(), [discriminator]

    def forward(self, noise):
        return F.softplus(-self.judges[0].score(self.draw(noise))).mean()


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.discriminator = Discriminator()
        self.generator = Generator(self.discriminator)
