import functools
import os
import random
import resource
import signal
import time

import pytest

from tests.project import assert_same_weights, one_message, toy
from tests.quick import wait_for


def cut(path):
    path.write_bytes(path.read_bytes()[:-5])


def flip(path):
    content = bytearray(path.read_bytes())
    content[-len(content) // 5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [cut, flip, os.remove])
def test_resume_names_the_damage_and_takes_the_last_sound_checkpoint(project, damage):
    project.configure({"checkpoint": dict(every_steps=1, keep=4)})
    project.train("--nproc", 2, "--zero", 3)
    expected = project.weights()
    broken = [(4, "weights-00001.safetensors"), (3, "optimizer-00000.safetensors"), (2, "manifest.json")]
    for step, name in broken:
        damage(project.checkpoint(step) / name)
    done = project.train("--nproc", 2, "--zero", 3, "--resume")
    assert all(f"step_{step:08d}/{name}" in done.stdout for step, name in broken)
    assert project.info()["resumed_from_step"] == 1
    assert [record["step"] for record in project.records()] == [1, 2, 3, 4]
    assert_same_weights(project.weights(), expected)


def test_a_run_with_only_damaged_checkpoints_stops(project):
    project.train()
    flip(project.checkpoint(4) / "weights-00000.safetensors")
    before = project.fingerprint()
    one_message(project.train("--resume", "--steps", 6, ok=False), "All are damaged", "weights-00000.safetensors")
    one_message(project.zerotrain("export", "run", "out.pth", ok=False), "fails its checksum")
    assert project.fingerprint() == before


def test_retention_keeps_the_newest_and_the_best(project):
    settings = {"data.val": toy("Points", count=2), "checkpoint": dict(every_steps=3, keep=2, best=dict(key="score"))}
    project.configure(settings | {"evaluation": dict(metric=toy("Scripted", scores=[1, 5, 2, 3]), every_steps=1)})
    project.train()
    assert project.saved() == [2, 3, 4]
    project.configure(settings | {"evaluation": dict(metric=toy("Scripted", scores=[4] * 5), every_steps=1)})
    project.train("--resume", "--steps", 9)
    assert project.saved() == [2, 6, 9] and project.info()["best_step"] == 2


def test_saves_by_epochs_and_by_seconds(project):
    project.configure({"checkpoint": dict(every_epochs=1, keep=9), "data.batch_size": 12})
    project.train("--epochs", 3)
    assert project.saved() == [3, 5, 8]
    project.configure({"checkpoint": dict(every_seconds=1e-6, keep=9)})
    project.train("--nproc", 2, into="timed")
    assert project.saved("timed") == [1, 2, 3, 4]


def test_sigkill_at_any_moment_loses_nothing(project):
    """It saves at every step, so most kills land in a save or in retention."""
    project.configure({"checkpoint": dict(every_steps=1, keep=1), "train.steps": 10**6, "engine.zero": 1})
    chance, reached = random.Random(0), 0
    for _ in range(5):
        command = project.start("--resume", "--nproc", 2)
        wait_for(lambda floor=reached: max(project.saved(), default=0) > floor)
        time.sleep(chance.uniform(0, 0.1))
        command.signal(signal.SIGKILL, whole_group=True)
        assert "damaged" not in command.wait().stdout
        assert project.info()["resumed_from_step"] == reached
        reached = max(project.saved())
    project.train("--resume", "--nproc", 2, "--steps", reached + 1)
    project.configure({"engine.zero": 1})
    project.train("--nproc", 2, "--steps", reached + 1, into="unbroken")
    assert_same_weights(project.weights(), project.weights("unbroken"))
    assert [record["step"] for record in project.records()] == list(range(1, reached + 2))


def test_a_save_that_cannot_be_written_leaves_the_earlier_ones(project):
    project.configure({"model.width": 300, "checkpoint": dict(every_steps=2, keep=1)})
    project.train("--steps", 2)
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (300_000, 300_000))
    one_message(project.train("--resume", "--nproc", 2, prepare=limit, ok=False), "Cannot write the checkpoint")
    assert [path.name for path in (project.run / "checkpoints").iterdir()] == ["step_00000002"]
    project.train("--resume")
    assert project.info()["resumed_from_step"] == 2


def test_two_runs_cannot_share_a_folder(project):
    project.configure({"train.steps": 10**6})
    first = project.start()
    wait_for((project.run / "metrics.jsonl").exists)
    try:
        one_message(project.train("--resume", ok=False), "Another run is using")
    finally:
        first.signal(signal.SIGTERM)
    assert first.wait().returncode == 0
