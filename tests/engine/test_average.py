"""A moving average with a schedule and with buffers, against torch's AveragedModel. It runs as a program of its own."""

import copy

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

import zerotrain
from tests.engine.misuses import Net
from tests.quick import quick_python


def compare():
    torch.manual_seed(0)
    plain, settings = Net(), dict(engine=dict(backend="torch", zero=3), optimizer=dict(type="sgd", lr=0.1, momentum=0))
    # These decays give the plain mean, which is AveragedModel's default.
    ema = dict(schedule=lambda updates: updates / (updates + 1), buffers=True)
    engine, mean = zerotrain.wrap(copy.deepcopy(plain), **settings, ema=ema), AveragedModel(plain, use_buffers=True)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for step, batch in enumerate(torch.randn(5, 6, 4)):
        for model in (plain, engine.model):
            # This starts the engine anew.
            model.body.requires_grad_(step >= 3)
        optimizer.zero_grad()
        plain(batch).backward()
        optimizer.step()
        mean.update_parameters(plain)
        engine.forward(batch)
        engine.backward()
        engine.step()
    with engine.averaged():
        count = {"norm.num_batches_tracked": plain.norm.num_batches_tracked}
        torch.testing.assert_close(engine.state_dict(), mean.module.state_dict() | count)
    torch.testing.assert_close(engine.state_dict(), plain.state_dict())
    engine.close()

    engine = zerotrain.wrap(Net(), **settings, ema=dict(schedule=lambda _updates: 99.9))
    engine.forward(batch)
    engine.backward()
    with pytest.raises(zerotrain.InputError, match="A decay is a number from 0 to 1"):
        engine.step()


def test_it_matches_torch_across_a_thaw():
    quick_python("-m", "tests.engine.test_average")


if __name__ == "__main__":
    compare()
