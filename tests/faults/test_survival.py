"""Seeded kills and faults, one after another. Each run must end as the unbroken one does, bit for bit."""

import itertools
import random
import shutil
from collections import Counter

import pytest

from tests.faults import faulty
from tests.faults.outcome import last_completed, living, result
from tests.quick import wait_for
from tests.sampling import in_ci
from zerotrain.engine.backends.support import BACKENDS, STAGES

STEPS = 30
USER_CODE = ("val", "predict", "process", "compute", "after_step", "after_evaluation", "state_dict")
# The point and the action. After these, the last completed step must be saved.
SAVING = [
    *((point, "raise") for point in USER_CODE),
    *(("after_step", "SIGTERM"), ("forward", "SIGUSR1"), ("predict", "SIGINT")),
    *(("val", "SIGTERM and hang"), ("compute", "SIGUSR1 and hang"), ("sample", "SIGTERM and hang")),
    *(("after_step", "move"), ("after_step", "kill the workers"), ("sample", "hang"), ("process", "hang")),
]
LOSING = [
    *((point, "SIGKILL") for point in ("forward", "sample", "compute", "after_evaluation", "after_train")),
    *[("file", "SIGKILL")] * 5,
    *[("forward", "kill all soon")] * 3,
    *(("after_step", "kill the command"), ("forward", "raise"), ("forward", "hang")),
    *(("build", "SIGTERM"), ("file", "fill")),
]
# How often a point is passed in the first few steps.
PASSES = {"build": 1, "after_train": 1, "sample": 25, "val": 10, "file": 45, "compute": 3, "after_evaluation": 2}


def break_once(project, chance, flags, ranks):
    """Return the fault if it struck, and whether the run has finished."""
    point, action = kind = chance.choice(SAVING + LOSING)
    rank = 0 if point in ("compute", "file") else chance.randrange(ranks)
    nth = chance.randint(1, PASSES.get(point, 5))
    impatient = ["--cfg-options", "engine.timeout=4"] * (action == "hang")
    (project.folder / "tripped").unlink(missing_ok=True)
    (project.folder / "completed").write_text("0")
    command = project.start("--resume", *flags, *impatient, env=faulty.fault(point, action, nth, rank))
    done = command.wait(120)
    story = f"{kind}, pass {nth} on rank {rank}: exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    wait_for(lambda: not living(command.process.pid), seconds=10)
    if (project.folder / "moved").exists():
        assert not project.run.exists(), story
        (project.folder / "moved").rename(project.run)
    struck = (project.folder / "tripped").exists()
    assert "damaged" not in done.stdout and (struck or impatient or done.returncode == 0), story
    if struck and kind in SAVING:
        assert max(project.saved(), default=0) == last_completed(project) or last_completed(project) < 2, story
        assert done.returncode == 0 or "SIG" not in action, story
    return kind if struck else None, done.returncode == 0 and "Finished" in done.stdout


def survive(project, backend, zero, ranks, faults, background=False):
    settings = faulty.config(backend=backend, zero=zero)
    settings |= {"train.steps": STEPS, "train.tensorboard": True, "data.workers": 1, "data.on_error": "skip"}
    settings |= {"data.train.unreadable": True, "checkpoint": dict(every_steps=2, keep=1, background=background)}
    settings |= {"ema.decay": 0.5} if background else {}
    project.configure(settings | {"checkpoint.best": dict(key="error", mode="min")})
    flags, chance, struck = ["--nproc", ranks], random.Random(f"{backend} {zero}"), Counter()
    project.train(*flags, into="unbroken")
    expected = result(project, "unbroken")
    assert expected["ending"][3] == 6 and None in (loss for _, loss, _, _ in expected["steps"])
    while struck.total() < faults:
        finished = False
        while not finished and struck.total() < faults:
            kind, finished = break_once(project, chance, flags, ranks)
            struck.update([kind] if kind else [])
        if not finished:
            project.train("--resume", *flags)
        assert result(project) == expected
        assert {expected["ending"][2], STEPS} <= set(project.saved())
        shutil.rmtree(project.run)
    print(f"{backend} {zero} on {ranks}: {struck.total()} faults of {len(struck)} kinds")


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("backend", "zero", "faults"),
    # Together, the long runs have a thousand faults.
    [in_ci("deepspeed", 3, 12), *itertools.product(BACKENDS, STAGES, [84])],
)
def test_a_run_survives_faults(project, backend, zero, faults):
    survive(project, backend, zero, ranks=1 if zero == 0 else 2, faults=faults)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("faults", [in_ci(8), 40])
def test_a_run_that_saves_in_the_background_survives_faults(project, faults):
    survive(project, "torch", 3, ranks=2, faults=faults, background=True)
