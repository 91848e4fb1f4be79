"""On a CPU, torch's BatchNorm1d loses digits on very many rows. `engine.sync_bn` must not."""

import pytest
import torch
from torch import nn

import zerotrain
from tests.launch import free_port, run


class Tall(nn.Module):
    """It has no linear layer, whose own weight gradient would lose digits on so many rows."""

    def __init__(self):
        super().__init__()
        self.bend, self.norm = nn.Parameter(torch.tensor([0.3, -0.2])), nn.BatchNorm1d(2, eps=1e-3)

    def forward(self, rows):
        return (self.norm(rows + self.bend * rows.square()).tanh() - rows.flip(1)).square().mean()


@pytest.mark.slow
@pytest.mark.ci
def test_a_million_rows_keep_their_digits():
    done = run("torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), __file__)
    assert float(done.stdout.split()[-1]) < 1e-4


if __name__ == "__main__":
    engine, exact = zerotrain.wrap(Tall(), engine=dict(backend="torch", zero=0, sync_bn=True)), Tall().double()
    torch.manual_seed(0)
    # As in a point cloud's groups, most rows repeat one value.
    rows = 1 + torch.randn(2**20, 2) * (torch.rand(2**20, 1) < 0.1)
    engine.forward(rows.chunk(2)[torch.distributed.get_rank()])
    engine.backward()
    exact(rows.double()).backward()
    ours = engine.read_gradients()
    if torch.distributed.get_rank() == 0:
        print(max(float((ours[name] - p.grad).norm() / p.grad.norm()) for name, p in exact.named_parameters()))
