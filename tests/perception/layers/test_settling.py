"""`settles_norms` against torch's own BatchNorm, whose momentum is set by hand before each batch."""

import copy

import pytest
import torch
from torch import nn

from zerotrain.perception.layers import settles_norms


class Settling(nn.Sequential):
    @settles_norms
    def forward(self, rows):
        return super().forward(rows)


@pytest.mark.parametrize("momentum", [0.01, 0.3])
def test_the_nth_batch_has_a_momentum_of_ten_over_n_plus_nine_or_the_layers_own(momentum):
    torch.manual_seed(0)
    model = Settling(nn.BatchNorm1d(3, momentum=momentum), nn.Linear(3, 5), nn.BatchNorm1d(5, momentum=momentum))
    model[2].num_batches_tracked += 7
    plain = nn.Sequential(*copy.deepcopy(model.double()))
    for step in range(1, 41):
        plain[0].momentum = max(momentum, 10 / (step + 9))
        plain[2].momentum = max(momentum, 10 / (step + 16))
        rows = step + torch.randn(4, 3, dtype=torch.float64) / 10
        for each in (model, plain):
            each(rows).pow(3).sum().backward()
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True))


def test_frozen_cumulative_and_untracked_layers_are_left_to_torch():
    layers = [nn.BatchNorm1d(3).eval(), nn.BatchNorm1d(3, momentum=None), nn.BatchNorm1d(3, track_running_stats=False)]
    model = Settling(*layers, nn.BatchNorm1d(3))
    plain = nn.Sequential(*copy.deepcopy(layers))
    for rows in torch.randn(3, 4, 3):
        model(rows)
        plain(rows)
    torch.testing.assert_close(model[:3].state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_constant_channel_gets_no_negative_variance():
    for momentum in torch.linspace(0.001, 0.2, 20).tolist():
        model = Settling(nn.BatchNorm1d(2, momentum=momentum))
        model(torch.ones(4, 2))
        assert 0 <= model[0].running_var.min() < 1e-4
