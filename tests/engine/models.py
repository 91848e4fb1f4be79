"""Models that stage 3 must build in pieces, release in time, or refuse."""

import copy
import cProfile
import pstats

from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.toy import Net
from zerotrain import session


class Large(nn.Module):
    """80 MiB, built in ways that come back to earlier parameters."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(18))
        self.layers.extend([copy.deepcopy(self.layers[0]), nn.Linear(1024, 1024)])
        rows = self.layers[1].weight.data[:7]
        for layer in self.layers[2:]:
            nn.init.normal_(layer.weight, std=0.01)
        rows.uniform_()
        self.layers[3].weight.data = self.layers[2].weight.data.t() * 2
        self.layers[4].weight.data.add_(float(self.layers[0].weight.detach().numpy().max()))

    def forward(self, batch):
        x = nn.functional.pad(batch["x"], (0, 1019))
        for layer in self.layers:
            x = layer(x).tanh()
        return x.square().mean()


class Chain(nn.Sequential):
    def __init__(self, tensors, shown_to_numpy=False):
        super().__init__(*(nn.Linear(5, 5) for _ in range(tensors // 2)))
        if shown_to_numpy:
            self.register_forward_pre_hook(lambda *_: self.show_to_numpy())

    def show_to_numpy(self):
        for parameter in self.parameters():
            parameter.detach().numpy()

    def forward(self, batch):
        return super().forward(batch["x"]).square().mean()


def count_calls(path):
    """Make `zerotrain train` write how many calls it made."""

    def counted(*arguments, work=session.train, **settings):
        with cProfile.Profile() as profile:
            work(*arguments, **settings)
        path.write_text(str(pstats.Stats(profile).total_calls))

    session.train = counted


class Misfit(Net):
    def __init__(self, habit):
        super().__init__()
        self.habit = habit
        self.norm, self.branch = nn.BatchNorm1d(9), nn.Sequential(nn.BatchNorm1d(9))
        self.in_place = nn.Sequential(nn.ELU(inplace=True), nn.Linear(9, 9))

    def forward(self, batch):
        x = self.first(batch["x"])
        if self.habit == "reentrant":
            x = checkpoint(self.middle, x, use_reentrant=True)
        if self.habit == "borrows":
            # The replay begins at the first of these, which is before `head` was gathered.
            x, _ = checkpoint(lambda y: (self.middle(y), self.head(y)), x, use_reentrant=False)
        if self.habit == "late_branch":
            x = self.norm(self.branch(x) if batch["index"][0] == 0 else x)
        if self.habit == "in_place":
            x = self.in_place(x)
        return {"output": x} if self.habit == "no_loss" else x.square().mean()
