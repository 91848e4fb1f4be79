"""An optimizer that the user has built, in a config given to `zerotrain.train`."""

import sys

from tests import launch

PROGRAM = """
import pytest, torch, zerotrain
from safetensors.torch import load_file
from tests.contract import models, plain
from tests.contract.updates import two_groups

COSINE = dict(T_max=6, eta_min=0.002)

def built():
    torch.manual_seed(0)
    model = models.Odd()
    return model, two_groups(model, "NAdam", lr=0.01, weight_decay=0.1)

def train(model, optimizer, steps, folder="run"):
    config = dict(
        model=model,
        optimizer=optimizer,
        schedule=dict(type="torch.optim.lr_scheduler:CosineAnnealingLR", **COSINE),
        data=dict(train=models.Samples(), batch_size=models.BATCH, shuffle=False),
        engine=dict(backend="torch", zero=3 if steps == 3 else 1),
        train=dict(steps=steps, clip_norm=1.0, tensorboard=False),
    )
    return zerotrain.train(config, work_dir=folder, resume=True)

train(*built(), steps=3)
ours = load_file(train(*built(), steps=5).work_dir / "model.safetensors")

model, optimizer = built()
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, **COSINE)
for first in range(0, 5 * models.BATCH, models.BATCH):
    plain.take_step(model, optimizer, plain.collate(models.Samples(), range(first, first + models.BATCH)), 1.0)
    scheduler.step()
torch.testing.assert_close(ours, dict(model.state_dict()), atol=1e-5, rtol=0)

with pytest.raises(zerotrain.errors.InputError, match="the very model that the optimizer was built on"):
    train(dict(type="tests.contract.models:Odd"), built()[1], 5, "another")
"""


def test_it_trains_with_its_groups_and_resumes_and_needs_its_own_model(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", launch.free_port()]
    launch.run(sys.executable, *launcher, "program.py", cwd=tmp_path)
    assert [record["step"] for record in launch.records(tmp_path / "run")] == [1, 2, 3, 4, 5]
