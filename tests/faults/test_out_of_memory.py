"""A pass that runs out of memory on one rank, while the others wait for it in the engine's collectives."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import zerotrain
from tests.launch import OFFLOAD_PATH, free_port, run
from tests.project import assert_same_weights, one_message
from tests.simulated_gpu.support import needs_simulator, simulated
from tests.toy import Points
from zerotrain.engine.backends import support

_STEP = 3


class _Greedy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_backward):
        ctx.in_backward = in_backward
        if not in_backward:
            _ask_too_much()
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        _ask_too_much()
        return gradient, None


def _ask_too_much():
    """torch's own allocator refuses, as often as the file says."""
    left = Path("failures left")
    if int(left.read_text()):
        left.write_text(str(int(left.read_text()) - 1))
        torch.empty(2**60, dtype=torch.uint8)


class Deep(nn.Module):
    """Its activations outweigh its weights. The pass that has the sample `at` fails half way."""

    def __init__(self, at, in_backward=False, writes=False):
        super().__init__()
        self.at, self.in_backward, self.writes = at, in_backward, writes
        self.first, self.norm = nn.Linear(5, 16), nn.BatchNorm1d(16)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16)) for _ in range(4))

    def forward(self, batch):
        if self.writes:
            with torch.no_grad():
                self.first.weight.mul_(0.9)
        x = self.norm(self.first(batch["x"]))[:, None] * torch.linspace(0, 1, 300, device=batch["x"].device)[:, None]
        for i, block in enumerate(self.blocks):
            x = x + block(x)
            if i == 1 and torch.distributed.is_initialized() and (batch["index"] == self.at).any():
                x = _Greedy.apply(x, self.in_backward)
        return (x.mean((1, 2)) - batch["y"]).square().mean()


def prepare(project, failures, step=_STEP, **arguments):
    """The step's fifth sample belongs to the last rank."""
    model = dict(type=f"{__name__}:Deep", at=6 * (step - 1) + 4, **arguments)
    changes = {"model": model, "data.shuffle": False, "engine": dict(units=["blocks"], timeout=60)}
    project.configure(changes | {"checkpoint": dict(every_steps=1, background=True)})
    (project.folder / "failures left").write_text(str(failures))


def assert_redone(project, done, flags, step=_STEP):
    assert f"ran out of memory computing step {step}" in done.stdout and "All ranks redo that step with" in done.stdout
    assert json.loads((project.run / "config.json").read_text())["engine"]["recompute"]
    assert [record["step"] for record in project.records()] == [1, 2, 3, 4]
    project.train(*flags, into="unbroken")
    assert_same_weights(project.weights(), project.weights("unbroken"))


def _engines():
    for i, backend in enumerate(support.BACKENDS):
        for zero in support.STAGES:
            in_ci = [pytest.mark.ci] if zero in (3, i) else []
            marks = [] if (backend, zero) == ("deepspeed", 3) else [pytest.mark.slow, *in_ci]
            yield pytest.param(backend, zero, marks=marks)


@pytest.mark.parametrize(("backend", "zero"), _engines())
def test_with_a_budget_all_ranks_redo_the_step_with_the_next_lever(project, backend, zero):
    prepare(project, failures=1, in_backward=True)
    flags = ["--nproc", 3 if backend == "torch" else 2, "--backend", backend, "--zero", zero]
    assert_redone(project, project.train(*flags, "--memory", "8GiB"), flags)


@pytest.mark.parametrize("nproc", [1, pytest.param(2, marks=[pytest.mark.slow, pytest.mark.ci])])
def test_the_first_step_is_redone_too(project, nproc):
    prepare(project, failures=1, step=1)
    flags = ["--nproc", nproc, "--backend", "torch", "--zero", 3]
    assert_redone(project, project.train(*flags, "--memory", "8GiB"), flags, step=1)


def test_with_no_budget_the_run_saves_and_names_leaner_settings(project):
    prepare(project, failures=1)
    flags = ["--nproc", 2, "--backend", "torch", "--zero", 2, "--cfg-options", "checkpoint.every_steps=None"]
    done = project.train(*flags, ok=False)
    one_message(
        done, "Rank 1 ran out of memory computing step 3", "engine = dict(zero=", "recompute=['blocks", "stands"
    )
    assert project.saved() == [_STEP - 1]
    project.train(*flags, "--resume")
    project.train(*flags, into="unbroken")
    assert_same_weights(project.weights(), project.weights("unbroken"))


@pytest.mark.slow
@pytest.mark.ci
def test_a_run_that_never_fits_ends_when_the_levers_do(project):
    prepare(project, failures=99)
    done = project.train("--nproc", 2, "--backend", "torch", "--memory", "8GiB", ok=False)
    one_message(done, "No setting that keeps the result needs much less", "stands")
    assert done.stdout.count("All ranks redo") > 1


@pytest.mark.slow
@pytest.mark.ci
def test_weights_that_the_failed_pass_has_written_are_not_saved(project):
    prepare(project, failures=1, writes=True)
    done = project.train(
        "--backend", "torch", "--memory", "8GiB", "--cfg-options", "checkpoint.every_steps=None", ok=False
    )
    one_message(done, "had written into its weights")
    assert not (project.run / "checkpoints").exists() or not project.saved()


def in_a_program():
    """With a model of its own, loader workers, and a folder as its last lever."""
    torch.manual_seed(0)
    model = Deep(at=6 * (_STEP - 1) + 4, in_backward=True)
    engine = dict(backend="torch", zero=3, recompute=["blocks"], accumulate=1, units=["blocks"])
    engine |= dict(memory="8GiB", offload_path=Path(OFFLOAD_PATH))
    data = dict(train=Points(), batch_size=6, shuffle=False, workers=1)
    config = dict(model=model, data=data, engine=engine, train=dict(steps=4, tensorboard=False))
    result = zerotrain.train(config | dict(work_dir=Path(sys.argv[1])))
    assert_same_weights(model.state_dict(), load_file(result.work_dir / "model.safetensors"))


@pytest.mark.slow
@pytest.mark.ci
def test_a_program_under_torchrun_redoes_the_step_on_disk(project):
    prepare(project, failures=1)
    for folder in ("run", "unbroken"):
        torchrun = ["torchrun", "--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
        run(*torchrun, "-m", __name__, folder, cwd=project.folder)
        engine = json.loads((project.folder / folder / "config.json").read_text())["engine"]
        assert engine["offload_activations"] == (folder == "run")
    assert_same_weights(project.weights(), project.weights("unbroken"))


@needs_simulator
@pytest.mark.slow
@pytest.mark.ci
def test_simulated_gpus_redo_the_step(project):
    prepare(project, failures=1, in_backward=True)
    words = [
        "-m",
        "zerotrain",
        "train",
        "toy.json",
        "--work-dir",
        "run",
        "--nproc",
        2,
        "--backend",
        "torch",
        "--zero",
        3,
    ]
    done = simulated(2, *words, "--memory", "8GiB", cwd=project.folder)
    assert "All ranks redo that step with" in done.stdout
    assert [record["step"] for record in project.records()] == [1, 2, 3, 4]


if __name__ == "__main__":
    in_a_program()
