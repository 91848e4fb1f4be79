"""A background save holds the step at which it began, and every way of ending a run takes care of it."""

import errno
import os
import sys
import threading
import time

import pytest

from tests.faults import faulty
from tests.faults.faulty import fault
from tests.faults.outcome import result
from tests.project import Project, one_message

TWO = ["--nproc", 2, "--zero", 3]


class Brake:
    """Rank 1's disk takes the save of step 4 only a while after step `until`. If `full`, it takes no more."""

    def __init__(self, until, full):
        self.until, self.full, self.reached = until, full, threading.Event()

    def before_train(self, run):
        if run.rank == 1 and self.until:
            sys.addaudithook(self._on_event)

    def after_step(self, run, result):
        if run.step == self.until:
            self.reached.set()

    def _on_event(self, event, arguments):
        if event == "open" and ".partial/weights" in str(arguments[0]):
            if "step_00000004" in str(arguments[0]):
                assert self.reached.wait(60), "training did not go on"
                time.sleep(0.3)
            if self.full and self.reached.is_set():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def configure(project, until=None, full=False, keep=1, background=True, **more):
    settings = faulty.config() | {"evaluation.every_steps": 8, "ema.decay": 0.5}
    settings["hooks"].append(dict(type=f"{__name__}:Brake", until=until, full=full))
    project.configure(settings | {"checkpoint": dict(every_steps=2, keep=keep, background=background)} | more)


def tensor_files(project):
    return {path.relative_to(project.run): path.read_bytes() for path in project.run.rglob("*.safetensors")}


@pytest.fixture(scope="module")
def blocking(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("blocking"))
    configure(project, keep=9, background=False)
    project.train(*TWO)
    return project


def test_training_goes_on_beside_a_save_which_holds_what_a_blocking_one_does(project, blocking):
    configure(project, until=6, keep=9)
    project.train(*TWO)
    assert project.saved() == [2, 4, 6, 8, 10, 12] and tensor_files(project) == tensor_files(blocking)
    assert result(project) == result(blocking)


@pytest.mark.parametrize(
    ("point", "action", "saved", "words"),
    [
        ("after_step", "SIGTERM", [5], "step_00000005 stands. Go on with --resume.\n"),
        ("after_step", "raise", [4, 5], "step_00000005 stands. Go on with --resume.\n"),
        ("after_step", "SIGKILL", [2], "step_00000002 stands"),
        ("forward", "raise", [4], "step_00000004 was under way"),
    ],
)
def test_a_fault_during_a_save(project, blocking, point, action, saved, words):
    configure(project, until=5)
    done = project.train(*TWO, env=fault(point, action, 5 + (point == "forward"), rank=1), ok=action == "SIGTERM")
    assert project.saved() == saved and words in done.stdout + done.stderr
    if action == "SIGKILL":
        configure(project)
        project.train(*TWO, "--resume")
        assert result(project) == result(blocking)


def test_a_failed_write_on_one_rank_stops_the_run_and_removes_nothing(project):
    configure(project, until=5, full=True)
    done = project.train(*TWO, ok=False)
    one_message(done, "Cannot write the checkpoint", "step_00000004 (rank 1:", "step_00000002 stands")
    assert "under way" not in done.stderr
    assert [path.name for path in (project.run / "checkpoints").iterdir()] == ["step_00000002"]


def test_an_error_while_the_average_is_scored_saves_the_weights_themselves(project, blocking):
    configure(project, **{"checkpoint.every_steps": 7})
    # The trial is scored first, and then the weights themselves.
    assert "planted" in project.train(*TWO, env=fault("compute", "raise", 3), ok=False).stderr
    assert project.saved() == [7, 8]
    project.train(*TWO, "--resume")
    assert result(project) == result(blocking)
