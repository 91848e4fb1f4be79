"""Runs the scripts in examples/, and the examples in the public docstrings."""

import pytest
import torch

from tests.launch import REPO, free_port, records, run
from tests.quick import quick, quick_python

EXAMPLES = REPO / "examples"


def test_training_from_python(tmp_path):
    done = quick_python(EXAMPLES / "from_python.py", cwd=tmp_path)
    assert float(done.stdout.rpartition("validation loss")[2]) < 0.1
    assert len(records(tmp_path / "runs" / "python")) == 140


@pytest.mark.slow
@pytest.mark.ci
def test_an_own_loop_on_two_ranks_equals_plain_torch(tmp_path):
    run("torchrun", "--master_port", free_port(), "--nproc_per_node", 2, EXAMPLES / "own_loop.py", cwd=tmp_path)
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(layers.parameters(), 0.02)
    for _ in range(100):
        x = torch.randn(64, 4)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(layers(x), x.sum(1, keepdim=True).sin()).backward()
        torch.nn.utils.clip_grad_norm_(layers.parameters(), 1.0)
        optimizer.step()
    expected = layers.state_dict(prefix="layers.")
    torch.testing.assert_close(torch.load(tmp_path / "regressor.pth"), dict(expected), atol=1e-4, rtol=0)


def test_a_separate_loss_function_and_a_hook(tmp_path):
    quick("train", EXAMPLES / "separate_loss.yaml", "--work-dir", "run", "--zero", 3, "--nproc", 2, cwd=tmp_path)
    steps = records(tmp_path / "run")
    assert 5 < len(steps) < 500 and all(step["loss"] < 0.02 for step in steps[-5:])
    assert steps[-1]["distance"] < steps[0]["distance"] / 5


def test_the_examples_in_the_public_docstrings(tmp_path):
    quick_python("-m", "tests.docstring_examples", cwd=tmp_path)
    assert len(records(tmp_path / "runs" / "first")) == 10
