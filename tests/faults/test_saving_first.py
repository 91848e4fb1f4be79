"""An error or a stop signal costs no completed step."""

import json
import shutil
import signal

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.faults import faulty
from tests.faults.faulty import fault
from tests.faults.outcome import result
from tests.project import Project, assert_same_weights, one_message, toy
from tests.quick import wait_for
from zerotrain.config.checking import check_section
from zerotrain.config.schema import CheckpointConfig

TWO = ["--nproc", 2, "--zero", 3]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("unbroken"))
    project.configure(faulty.config())
    project.train(*TWO)
    return result(project)


def test_a_run_saves_every_half_hour_unless_told_otherwise():
    def seconds(**section):
        return check_section(CheckpointConfig, section).every_seconds

    assert seconds() == seconds(keep=1) == 1800
    assert seconds(every_steps=5) is seconds(every_epochs=1) is seconds(every_seconds=None) is None
    assert seconds(every_steps=5, every_seconds=60) == 60


# The trial before the first step passes each point of an evaluation once on rank 0. Rank 1 has two batches in each.
@pytest.mark.parametrize(
    ("point", "nth", "rank", "saved"),
    [
        ("sample", 14, 1, 4),
        ("val", 4, 1, 6),
        ("predict", 3, 1, 6),
        ("process", 2, 1, 3),
        ("compute", 3, 0, 6),
        ("after_step", 5, 1, 5),
        ("after_evaluation", 3, 1, 9),
        ("state_dict", 2, 0, 1),
        ("compute", 5, 0, 12),
    ],
)
def test_an_error_on_one_rank_saves_the_last_completed_step(fragile, unbroken, point, nth, rank, saved):
    done = fragile.train(*TWO, env=fault(point, "raise", nth, rank), ok=False)
    assert done.stderr.count(f"ValueError: planted in {point}") == 1 and f"rank {rank} failed" in done.stderr
    assert f"step_{saved:08d} stands" in done.stderr and "faulty.py" in done.stderr
    assert fragile.saved() == [saved]
    assert (fragile.run / "model.safetensors").exists() == (saved == 12), "the export comes before the last evaluation"
    fragile.train(*TWO, "--resume")
    assert result(fragile) == unbroken


def test_an_error_inside_a_step_names_the_checkpoint_that_stands(fragile):
    every_two = ["--cfg-options", "checkpoint.every_steps=2"]
    for action, words in [("raise", "planted in forward"), ("SIGKILL", "rank 1 was ended by SIGKILL")]:
        done = fragile.train(*TWO, *every_two, into=action, env=fault("forward", action, 6, 1), ok=False)
        assert words in done.stderr and f"{action}/checkpoints/step_00000004 stands" in done.stderr


@pytest.mark.parametrize(("point", "nth", "rank"), [("val", 4, 1), ("compute", 3, 0)])
def test_a_signal_breaks_off_an_evaluation_and_the_resume_repeats_it(fragile, unbroken, point, nth, rank):
    done = fragile.train(*TWO, env=fault(point, "SIGUSR1 and hang", nth, rank))
    assert "SIGUSR1: stopped at step 6" in done.stdout and fragile.saved() == [6] and not fragile.info()["finished"]
    assert [record["step"] for record in fragile.records(split="val")] == [3]
    fragile.train(*TWO, "--resume")
    assert result(fragile) == unbroken


def test_a_signal_to_a_waiting_rank_reaches_the_one_that_is_scoring(fragile):
    command = fragile.start(*TWO, env=fault("compute", "hang", 2))
    wait_for((fragile.folder / "tripped").exists)
    max(psutil.Process(command.process.pid).children(), key=lambda rank: rank.pid).send_signal(signal.SIGUSR1)
    assert command.wait(60).returncode == 0 and fragile.saved() == [3]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_during_start_up_ends_the_job_cleanly(fragile, ranks):
    done = fragile.train("--nproc", ranks, env=fault("build", "SIGUSR1 and hang", rank=ranks - 1))
    assert done.stdout.count("SIGUSR1: stopped") == 1 and "error" not in done.stderr
    assert fragile.saved() == []


def test_a_signal_while_the_config_is_read_ends_the_job_cleanly(project):
    (project.folder / "slow.py").write_text("import os, time\nos.kill(os.getpid(), 15)\ntime.sleep(600)\n")
    assert "SIGTERM: stopped" in project.zerotrain("train", "slow.py", "--nproc", 2).stdout


def test_a_due_save_comes_before_the_evaluation_which_then_marks_it(fragile):
    fragile.configure(faulty.config() | {"checkpoint": dict(every_steps=3, best=dict(key="error", mode="min"))})
    fragile.train(env=fault("compute", "SIGKILL", 3), ok=False)
    marks = [json.loads((fragile.checkpoint(step) / "manifest.json").read_text()) for step in (3, 6)]
    assert [(mark["progress"]["evaluated_at"], mark["progress"]["best_step"]) for mark in marks] == [(3, 3), (3, 3)]
    assert [mark["hooks"]["Diary.0"]["evaluated"] for mark in marks] == [[3], [3]]
    fragile.train("--resume")
    errors = {record["step"]: record["error"] for record in fragile.records(split="val")}
    assert list(errors) == [3, 6, 9, 12] and fragile.info()["best_step"] == min(errors, key=errors.get)


class Halver:
    def after_evaluation(self, run, scores):
        run.engine.state.pieces()["head.weight"].weight.mul_(0.5)
        run.engine.state.refresh()


def test_weights_that_a_hook_changes_after_an_evaluation_reach_the_checkpoint(project):
    settings = {"data.val": toy("Points", count=2), "evaluation.every_steps": 2}
    project.configure(settings)
    project.train(*TWO, "--steps", 2, into="untouched")
    project.configure(settings | {"hooks": [dict(type=f"{__name__}:Halver")]})
    project.train(*TWO, into="unbroken")
    project.train(*TWO, "--steps", 2)
    assert torch.equal(project.weights()["head.weight"], project.weights("untouched")["head.weight"] / 2)
    assert len(list(project.checkpoint(2).iterdir())) == 5, "the files that were replaced are gone"
    project.train(*TWO, "--resume")
    assert_same_weights(project.weights(), project.weights("unbroken"))


def test_a_run_that_a_hook_ended_stays_ended_after_a_fault_in_its_last_evaluation(fragile):
    fragile.configure(faulty.config() | {"hooks": [toy("Act", at=2, action="stop")]})
    fragile.train(env=fault("compute", "SIGKILL", 2), ok=False)
    fragile.train("--resume")
    assert (fragile.info()["finished"], fragile.info()["last_step"]) == (True, 2)
    fragile.train("--resume")
    assert fragile.info()["last_step"] == 12


def test_buffers_do_not_depend_on_how_often_a_run_saves_or_evaluates(fragile, unbroken):
    fragile.train(*TWO, "--cfg-options", "checkpoint.every_steps=1", "evaluation.every_steps=None")
    assert result(fragile)["weights"] == unbroken["weights"]
    assert None in (loss for _, loss, _, _ in unbroken["steps"])
    assert all(tensor.isfinite().all() for tensor in load_file(fragile.run / "model.safetensors").values())


@pytest.mark.parametrize("fate", ["moved", "removed"])
def test_a_run_folder_that_goes_away_is_named(fragile, fate):
    command = fragile.start("--nproc", 2, "--steps", 10**6, "--cfg-options", "checkpoint.every_steps=50")
    wait_for(fragile.saved)
    fragile.run.rename(fragile.folder / "elsewhere")
    while fate == "removed" and (fragile.folder / "elsewhere").exists():
        shutil.rmtree(fragile.folder / "elsewhere", ignore_errors=True)
    done = command.wait()
    one_message(done, "run folder", "was moved" if fate == "moved" else "was ")
    assert not fragile.run.exists()
    if fate == "moved":
        last = fragile.records("elsewhere")[-1]["step"]
        assert fragile.saved("elsewhere")[-1] == last and f"elsewhere/checkpoints/step_{last:08d}" in done.stderr
