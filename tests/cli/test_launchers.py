"""The engines' own launchers, started as a user types them."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests import launch
from tests.launch import REPO, free_port, records
from tests.project import assert_same_weights
from tests.quick import wait_for
from tests.sampling import in_ci

SCRIPT = REPO / "launch" / "train.py"


def launcher(name, ranks):
    return {
        "deepspeed": ["deepspeed", "--master_port", free_port(), "--num_accelerators", ranks, SCRIPT],
        "colossalai": ["colossalai", "run", "--master_port", free_port(), "--nproc_per_node", ranks, SCRIPT],
        "torch": ["torchrun", "--master_port", free_port(), "--nproc_per_node", ranks, SCRIPT],
    }[name]


def deepspeed_buffers():
    """What DeepSpeed's shared-memory collective leaves behind. The folder's other files belong to other tests."""
    return set(Path("/dev/shm").glob("deepspeed_*"))


@pytest.mark.parametrize("backend", ["deepspeed", "colossalai", "torch"])
def test_each_launcher_picks_its_engine_and_gives_the_same_weights(project, backend):
    project.configure({"engine.backend": None, "engine.zero": 2})
    project.train("--backend", "torch", "--zero", 0, into="alone")
    buffers = deepspeed_buffers()
    done = launch.run(*launcher(backend, 2), "toy.json", "--work-dir", "run", cwd=project.folder)
    assert (project.info()["backend"], project.info()["world_size"]) == (backend, 2)
    assert done.stdout.count(f"{backend}, ZeRO 2") == 1 and "tensornvme" not in done.stdout
    assert_same_weights(project.weights(), project.weights("alone"), 1e-5)
    assert deepspeed_buffers() <= buffers


def test_bad_input_is_shown_once_under_a_launcher(project):
    done = launch.run(*launcher("torch", 2), "toy.json", "--cfg-options", "train.step=1", cwd=project.folder, ok=False)
    assert done.stderr.count("Unknown key train.step") == 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["deepspeed", in_ci("colossalai"), "torch"])
def test_an_exception_on_one_rank_is_shown_under_each_launcher(project, backend):
    project.configure({"model.fault": "raise", "data.shuffle": False})
    done = launch.run(*launcher(backend, 2), "toy.json", cwd=project.folder, ok=False)
    assert "rank 1 failed" in done.stderr + done.stdout and "sample 21 is cursed" in done.stderr + done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "number"),
    [
        in_ci("deepspeed", signal.SIGTERM),
        ("deepspeed", signal.SIGINT),
        ("colossalai", signal.SIGTERM),
        ("colossalai", signal.SIGINT),
        ("torch", signal.SIGTERM),
        in_ci("torch", signal.SIGINT),
    ],
)
def test_a_signal_to_the_launchers_group_saves(project, backend, number):
    project.configure({"train.steps": 10**6})
    process = launch.start(*launcher(backend, 2), "toy.json", "--work-dir", "run", cwd=project.folder)
    wait_for(lambda: (project.run / "metrics.jsonl").exists() and project.records())
    ranks = [child for child in psutil.Process(process.pid).children(recursive=True) if "RANK" in child.environ()]
    os.killpg(process.pid, number)
    if (backend, number) == ("colossalai", signal.SIGINT):
        # After Ctrl-C this launcher may wait for its own helper for ever, whatever script it ran.
        assert len(ranks) == 2 and not psutil.wait_procs(ranks, timeout=30)[1]
        os.killpg(process.pid, signal.SIGTERM)
    launch.finish(process)
    wait_for(lambda: "finished" in project.info(), seconds=30)
    assert project.saved() == [project.records()[-1]["step"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("deepspeed launch/train.py --zero 2", ("deepspeed", 1, "FusedAdam")),
        pytest.param(
            "deepspeed launch/train.py --zero 2 --steps 10", ("deepspeed", 1, "FusedAdam"), marks=pytest.mark.ci
        ),
        (
            "colossalai run --nproc_per_node 8 launch/train.py configs/3dssd/colossalai_zero2.py --steps 10",
            ("colossalai", 8, "HybridAdam"),
        ),
    ],
)
def test_the_readmes_launcher_commands(tmp_path, command, expected):
    launch.run(*command.split(), "--work-dir", tmp_path)
    info = json.loads((tmp_path / "run.json").read_text())
    assert (info["backend"], info["world_size"], info["optimizer"].rpartition(".")[2]) == expected
    assert len(records(tmp_path)) == info["steps"] and info["parameters"] == 2_513_858
    if "--steps" not in command:
        assert records(tmp_path, "val")[-1]["Car/3d/moderate/R40"] >= 50


def make_train(arguments):
    """What `make train` gives to Python."""
    planned = launch.run("make", "--dry-run", "--no-print-directory", "train", f"ARGS={arguments}")
    return planned.stdout.splitlines()[-1].split()[1:]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "pointpillars/first_run"),
        ("--steps 3", "pointpillars/first_run --steps 3"),
        ("--zero 3 gpt/synthetic", "--zero 3 gpt/synthetic"),
        ("mine.yaml", "mine.yaml"),
    ],
)
def test_make_train_takes_the_first_run_unless_a_config_is_named(arguments, expected):
    assert make_train(arguments) == ["launch/train.py", *expected.split()]


@pytest.mark.slow
@pytest.mark.ci
def test_make_train_finds_the_cars_of_unseen_scenes_and_names_a_picture(tmp_path):
    done = launch.run(sys.executable, *make_train(f"--work-dir {tmp_path}"))
    assert records(tmp_path, "val")[-1]["Car/3d/moderate/R40"] >= 80
    picture = Path(re.search(r"A picture of the predictions is in (.*)\.", done.stdout)[1])
    assert picture.is_relative_to(tmp_path) and picture.read_bytes().startswith(b"\x89PNG")
