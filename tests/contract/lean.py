"""A model of all the lean perception layers. The plain loop trains their plain forms."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.contract.models import BATCH
from tests.perception.layers.plain import as_plain, scramble_norms
from zerotrain.perception.layers import (
    NeighbourPool,
    NormedConvolutions,
    SlotPool,
    SparseImage,
    Upsampled,
    Upsampling,
    project_joined,
)

POINTS, CENTRES, SLOTS, SIDE = 9, 4, 3, 4


class Scenes(torch.utils.data.Dataset):
    """Only the first samples of a batch have pillars, so the last rank has none."""

    def __len__(self):
        return 5 * BATCH

    def __getitem__(self, index):
        random = torch.Generator().manual_seed(index)
        return dict(
            points=torch.randn(POINTS, 5, generator=random),
            neighbours=torch.randint(POINTS // 2, (CENTRES, SLOTS), generator=random),
            slots=torch.randn(CENTRES, SLOTS, 2, generator=random),
            has_pillars=index % BATCH < 3,
            y=torch.randn(SIDE // 2, SIDE // 2, 2, generator=random),
        )


class Lean(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.pool, self.pillars = nn.Linear(2, 3), NeighbourPool(3, (4, 5, 4), eps=0.1), SlotPool(2, 4)
        self.convolutions, self.up = NormedConvolutions(4, (3, 4), stride=2), Upsampling(4, 3, factor=1)
        self.head = nn.Linear(3, 2)
        scramble_norms(self)

    def forward(self, batch):
        xyz, chosen = batch["points"][..., :3], batch["has_pillars"].nonzero()[:, 0]
        pooled = self.pool(xyz, self.embed(batch["points"][..., 3:]), xyz[:, :CENTRES], batch["neighbours"])
        if len(chosen):
            pillars = self.pillars(batch["slots"][chosen].flatten(0, 1)).unflatten(0, (-1, CENTRES))
            pooled = pooled.index_add(0, chosen, pillars.to(pooled.dtype))
        image, row = torch.cartesian_prod(*(torch.arange(n, device=xyz.device) for n in (len(xyz), CENTRES))).unbind(1)
        places = torch.stack([image, row, 3 * row % SIDE], dim=1)
        up = self.up(self.convolutions(SparseImage(pooled.flatten(0, 1), places, len(xyz), SIDE, SIDE)))
        if isinstance(up, Upsampled):
            return F.mse_loss(project_joined([up], self.head.weight, self.head.bias), batch["y"])
        return F.mse_loss(self.head(up.permute(0, 2, 3, 1)), batch["y"])

    def for_the_plain_loop(self):
        return as_plain(self)
