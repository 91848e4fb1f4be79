"""Whole runs whose state lies in files, on a disk that is full, shared or failing."""

import json
import os
import resource
import signal
from pathlib import Path

import pytest
import torch

from tests.launch import OFFLOAD_PATH, offload_descriptors
from tests.project import assert_same_weights, one_message, toy

IN_FILES = ["--nproc", 2, "--zero", 3, "--offload", "all", "--offload-path", OFFLOAD_PATH]
IN_MEMORY = ["--nproc", 2, "--zero", 3]
SAVED = {"checkpoint": dict(every_steps=1, background=True), "ema": dict(decay=0.8)}


class BadDisk:
    """After the second step, rank 1's disk loses the file, or takes no more writes to it."""

    def __init__(self, fails):
        self.fails = fails

    def after_step(self, run, result):
        if (run.step, run.rank) != (2, 1):
            return
        (descriptor,) = offload_descriptors()
        if self.fails == "read from":
            os.ftruncate(descriptor, 0)
        else:
            os.dup2(os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY), descriptor)


class Viewing(torch.optim.Optimizer):
    """It adds to its momentum through a view that it has kept."""

    def __init__(self, parameters, lr=0.01):
        super().__init__(parameters, dict(lr=lr))
        self.views = {}

    @torch.no_grad()
    def step(self):
        for weight in (weight for weight in self.param_groups[0]["params"] if weight.grad is not None):
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            self.views.setdefault(weight, momentum.view(-1)).add_(weight.grad.view(-1))
            weight.sub_(momentum, alpha=self.param_groups[0]["lr"])


def small_disk():
    """The weights fit, and the moments do not."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


@pytest.fixture
def expected(project):
    project.configure(SAVED)
    project.train(*IN_MEMORY, into="in memory")
    return project.weights("in memory")


def test_a_run_moves_between_files_and_memory_and_survives_a_kill(project, expected):
    project.configure(SAVED | {"hooks": [toy("Act", at=3, action="SIGKILL", once="killed")]})
    beside = project.start(*IN_FILES, "--cfg-options", "hooks=[]", into="beside")
    assert project.train(*IN_FILES, ok=False).returncode == 128 + signal.SIGKILL
    assert beside.wait().returncode == 0
    assert not list(Path(OFFLOAD_PATH).iterdir())
    assert_same_weights(project.weights("beside"), expected)
    assert project.info("beside")["offload_file_bytes"] > 0

    project.train(*IN_MEMORY, "--resume")
    assert_same_weights(project.weights(), expected)
    project.train(*IN_FILES, "--resume", "in memory/checkpoints/step_00000002", into="back")
    assert_same_weights(project.weights("back"), expected)
    averages = [(project.folder / run / "model_ema.safetensors").read_bytes() for run in ("back", "in memory")]
    assert averages[0] == averages[1]


def test_a_disk_that_fails_stops_all_ranks_and_leaves_the_last_checkpoint(project, expected):
    for fails in ("read from", "write to"):
        hook = dict(type=f"{__name__}:BadDisk", fails=fails)
        project.configure(SAVED | {"hooks": [hook], "checkpoint": dict(every_steps=2 if fails == "write to" else 1)})
        done = project.train(*IN_FILES, into=fails, ok=False)
        one_message(done, f"rank 1 cannot {fails} its file in engine.offload_path", "stands")
        project.train(*IN_FILES, "--resume", "--cfg-options", "hooks=[]", into=fails)
        assert_same_weights(project.weights(fails), expected)


def test_an_optimizer_that_keeps_views_of_its_state_has_that_in_memory(project):
    project.configure({"optimizer": dict(type=f"{__name__}:Viewing", lr=0.01)})
    assert "Viewing keeps views of its state" in project.train(*IN_FILES).stdout
    project.train(*IN_MEMORY, into="in memory")
    assert_same_weights(project.weights(), project.weights("in memory"))


def test_a_full_disk_and_a_folder_in_memory_are_refused_before_the_first_step(project):
    one_message(project.train(*IN_FILES, ok=False, prepare=small_disk), "cannot claim", "Make room")
    one_message(project.train(*IN_FILES, "--offload-path", "/dev/shm", ok=False), "lies in memory")
    assert not (project.run / "metrics.jsonl").exists()


def test_eval_verify_and_doctor_take_the_folder(project):
    project.configure({"data.val": toy("Points", count=7), "evaluation.metric": toy("MeanError")})
    project.train(*IN_FILES)
    scores = json.loads(project.zerotrain("eval", "toy.json", "run", *IN_FILES, "--json").stdout)
    assert scores["error"] == project.records(split="val")[-1]["error"]
    report = project.zerotrain("verify", "toy.json", "--backend", "torch", *IN_FILES, "--json").stdout
    (row,) = json.loads(report)["results"]
    assert (row["result"], row["same_bits_as_in_memory"]) == ("same", True)
    for path, words in ((OFFLOAD_PATH, "MiB/s"), ("/dev/shm", "lies in memory")):
        done = project.zerotrain("doctor", "--no-ranks", "--offload-path", path, ok=path == OFFLOAD_PATH)
        assert any(words in line for line in done.stdout.splitlines() if " offload_path " in line)


def test_verify_sees_a_single_other_bit(tmp_path):
    from zerotrain.verify import trace
    from zerotrain.verify.compare import first_other_bits

    for name, weight in (("a", torch.ones(3)), ("b", torch.ones(3).nextafter(torch.arange(3.0).clamp(min=1)))):
        (tmp_path / name).mkdir()
        trace.save(tmp_path / name, "0", trace.StepTrace(1.0, 1.0, 0.1, None, {}, {"weight": weight}, {}))
    assert first_other_bits(tmp_path / "a", tmp_path / "a") is None
    assert "weight differs" in first_other_bits(tmp_path / "a", tmp_path / "b")
