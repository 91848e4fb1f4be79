"""A step that is not applied leaves the buffers as they were, however the model writes them."""

import pytest
import torch
from torch import nn


class Writer(nn.Module):
    """Sample 6 is NaN. With `hidden`, only the buffers see that."""

    def __init__(self, hidden):
        super().__init__()
        self.hidden, self.layer = hidden, nn.Linear(5, 1)
        for name in ("in_place", "through_data", "new_data", "replaced", "unsaved"):
            self.register_buffer(name, torch.zeros(5), persistent=name != "unsaved")
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("lowest", torch.tensor(torch.inf))
        self.register_buffer("expanded", torch.zeros(1).expand(3), persistent=False)
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.cached = 1

    def forward(self, batch):
        x = batch["x"] * (torch.nan if 6 in batch["index"] else 1.0)
        mean = batch["index"].float().mean() + 0 * x.mean(0)
        self.in_place += mean
        self.through_data.data.add_(mean)
        self.new_data.data = self.new_data + mean
        self.replaced, self.unsaved = self.replaced + mean, self.unsaved + mean
        self.calls += 1
        assert len(self.cache) == self.cached
        self.cache, self.cached = torch.zeros(self.cached + 1), self.cached + 1
        return self.layer(batch["x"] if self.hidden else x).square().mean()


@pytest.mark.parametrize("hidden", [False, True])
def test_a_skipped_step_leaves_no_trace(project, hidden):
    settings = {"model": dict(type=f"{__name__}:Writer", hidden=hidden), "data.shuffle": False, "engine.units": []}
    project.configure(settings | {"train.accept": ["split_state"]})
    error = project.train("--nproc", 2, ok=False).stderr
    assert "the buffers in_place, new_data, replaced, through_data" in error
    project.train("--resume", "--nproc", 2, "--cfg-options", "train.on_nonfinite=skip")
    assert [record["skipped"] for record in project.records()] == [False, True, False, False]
    weights = project.weights()
    # Rank 0's samples in the three steps that count are 0 to 2, 12 to 14 and 18 to 20.
    for name in ("in_place", "through_data", "new_data", "replaced"):
        assert weights[name].tolist() == [1 + 13 + 19] * 5
    assert weights["calls"] == 3
