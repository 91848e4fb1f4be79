"""Nothing hangs, and nothing is left behind."""

import multiprocessing
import os
import signal
import time

import psutil
import pytest

from tests import launch, toy
from tests.faults.faulty import fault
from tests.faults.outcome import living
from tests.project import one_message
from tests.quick import wait_for

IMPATIENT = ["--cfg-options", "engine.timeout=4"]


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (2, 1)])
def test_a_hung_sample_is_named_and_the_last_step_is_saved(fragile, ranks, workers):
    plan = fault("sample", "hang", 2 * 6 // ranks + 1, ranks - 1)
    command = fragile.start("--nproc", ranks, *IMPATIENT, f"data.workers={workers}", "data.shuffle=False", env=plan)
    samples = "[15, 16, 17]" if ranks == 2 else "[12, 13, 14, 15, 16, 17]"
    one_message(command.wait(60), "engine.timeout", f"rank {ranks - 1} is stuck", f"samples {samples} of data.train")
    assert fragile.saved() == [2]
    wait_for(lambda: not living(command.process.pid), seconds=10)


def test_a_lone_rank_that_hangs_in_a_step_ends(fragile):
    done = fragile.start(*IMPATIENT, "checkpoint.every_steps=2", env=fault("forward", "hang", 4)).wait(60)
    one_message(done, "rank 0 is stuck while computing step 4", "in predict", "step_00000002 stands")


@pytest.mark.slow
@pytest.mark.ci
def test_a_frozen_rank_is_named_by_the_others(fragile):
    done = fragile.start("--nproc", 2, *IMPATIENT, env=fault("forward", "SIGSTOP", 2, rank=1)).wait(60)
    one_message(done, "engine.timeout", "rank 1 does not answer")


@pytest.mark.slow
@pytest.mark.ci
def test_native_code_that_holds_pythons_lock_cannot_hang_a_job(fragile):
    done = fragile.start(*IMPATIENT, env=fault("forward", "freeze", 1)).wait(60)
    assert done.returncode == 1 and "Timeout" in done.stderr and "in predict" in done.stderr


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(("point", "saved"), [("forward", []), ("after_step", [2])])
def test_sigterm_ends_a_hung_job_long_before_the_timeout(fragile, point, saved):
    done = fragile.start("--nproc", 2, env=fault(point, "SIGTERM and hang", 2, rank=1)).wait(120)
    one_message(done, "after SIGTERM", "rank 1 is stuck")
    assert fragile.saved() == saved


class Deserter:
    def after_step(self, run, result):
        if run.rank == 1:
            raise ValueError("gone before the gather")
        run.engine.state_dict()


@pytest.mark.slow
@pytest.mark.ci
def test_a_hook_that_fails_before_its_own_collective_ends_the_job_with_its_error(project):
    project.configure({"hooks": [dict(type=f"{__name__}:Deserter")], "engine.zero": 3})
    done = project.start("--nproc", 2).wait(120)
    assert done.returncode and done.stderr.count("ValueError: gone before the gather") == 1


def test_a_dead_worker_is_named_and_the_last_step_is_saved(fragile):
    done = fragile.train("--cfg-options", "data.workers=1", env=fault("sample", "SIGKILL", 45), ok=False)
    one_message(done, "loader worker ended with SIGKILL", "data.train", "rank 0")
    assert fragile.saved() == [fragile.records()[-1]["step"]]


@pytest.mark.parametrize("victim", ["command", "rank"])
def test_no_worker_outlives_a_kill_even_in_the_middle_of_a_sample(fragile, victim):
    command = fragile.start("--nproc", 2, "--cfg-options", "data.workers=2", env=fault("sample", "hang", 8))
    wait_for((fragile.folder / "tripped").exists)
    parent = psutil.Process(command.process.pid)
    wait_for(lambda: len(parent.children(recursive=True)) >= 6)
    (parent if victim == "command" else parent.children()[0]).kill()
    wait_for(lambda: not living(parent.pid), seconds=10)
    assert command.wait().returncode


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("launcher", ["torchrun --nproc_per_node", "deepspeed --num_accelerators"])
def test_ranks_save_and_leave_when_their_launcher_is_killed(fragile, launcher):
    words = [*launcher.split(), 2, "--master_port", launch.free_port(), launch.REPO / "launch/train.py", "toy.json"]
    flags = ["--work-dir", "run", "--steps", 10**6, "--cfg-options", "data.workers=1"]
    process = launch.start(*words, *flags, cwd=fragile.folder)
    wait_for(lambda: (fragile.run / "metrics.jsonl").exists() and fragile.records())
    family = psutil.Process(process.pid).children(recursive=True)
    rank = next(member for member in family if "LOCAL_RANK" in member.environ())
    os.kill(rank.ppid(), signal.SIGKILL)
    wait_for(lambda: not any(m.is_running() and m.status() != psutil.STATUS_ZOMBIE for m in family), seconds=10)
    launch.finish(process)
    assert fragile.saved() == [fragile.records()[-1]["step"]]


class Pooled(toy.MeanError):
    def compute(self, records):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            # Leaving the block sends SIGTERM to a process that is still busy.
            pool.apply_async(time.sleep, [600])
            time.sleep(0.3)
        return super().compute(records)


def test_a_signal_to_a_process_of_the_users_own_does_not_stop_the_run(fragile):
    done = fragile.start("--cfg-options", f"evaluation.metric.type={__name__}:Pooled").wait(60)
    assert done.returncode == 0 and fragile.info()["finished"]


def test_a_rank_that_hangs_in_its_start_up_is_named(fragile):
    done = fragile.start("--nproc", 2, *IMPATIENT, env=fault("build", "hang", rank=1)).wait(60)
    one_message(done, "engine.timeout", "rank 1 is stuck while starting", "in __init__")
