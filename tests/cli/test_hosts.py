"""Two hosts, as two network namespaces on a private cable, each with its own torchrun."""

import os
import shutil
import subprocess

import psutil
import pytest

from tests import launch
from tests.project import assert_same_weights, toy
from tests.quick import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.ci]
SCRIPT = launch.REPO / "launch" / "train.py"


@pytest.fixture
def hosts():
    names = [f"zt{os.getpid()}{letter}" for letter in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    try:
        commands = [f"netns add {names[1]}", f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}"]
        for i, name in enumerate(names):
            commands += [f"-n {name} addr add 10.77.0.{i + 1}/24 dev wire"]
            commands += [f"-n {name} link set {device} up" for device in ("wire", "lo")]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "del", name])


def start_on(hosts, project, restarts=0, before_second=()):
    processes = []
    for i, name in enumerate(hosts):
        torchrun = (
            f"torchrun --nnodes 2 --nproc_per_node 1 --max_restarts {restarts} --rdzv_backend c10d "
            f"--rdzv_endpoint 10.77.0.1:29400 --rdzv_conf is_host={int(i == 0)} --local_addr 10.77.0.{i + 1}"
        )
        words = [*torchrun.split(), SCRIPT, "toy.json", "--work-dir", "run", "--resume"]
        variables = {"GLOO_SOCKET_IFNAME": "wire"}
        prefix = ["ip", "netns", "exec", name, *(before_second if i else ())]
        processes.append(launch.start(*prefix, *words, cwd=project.folder, env=variables))
    return processes


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_rank_restarts_the_job_from_its_checkpoint(hosts, project):
    settings = {"engine.backend": "deepspeed", "engine.zero": 3, "train.steps": 10, "checkpoint.every_steps": 3}
    project.configure(settings)
    project.train("--nproc", 2, into="unbroken")
    project.configure(settings | {"hooks": [toy("Act", at=8, action="SIGKILL", once=str(project.folder / "done"))]})
    for done in map(launch.finish, start_on(hosts, project, restarts=2)):
        assert done.returncode == 0, done.stderr
    assert project.info()["resumed_from_step"] == 6
    assert [record["step"] for record in project.records()] == list(range(1, 11))
    assert_same_weights(project.weights(), project.weights("unbroken"))


def test_a_cut_cable_is_an_error_within_the_timeout(hosts, project):
    project.configure({"train.steps": 10**6, "engine.timeout": 10})
    processes = start_on(hosts, project)
    try:
        wait_for(lambda: (project.run / "metrics.jsonl").exists() and project.records())
        ranks = [rank for process in processes for rank in psutil.Process(process.pid).children()]
        assert len(ranks) == 2
        subprocess.run(["ip", "-n", hosts[1], "link", "set", "wire", "down"], check=True)
        wait_for(lambda: all(map(has_ended, ranks)), seconds=40)
    finally:
        subprocess.run(["ip", "-n", hosts[1], "link", "set", "wire", "up"], check=True)
        ended = [launch.finish(process, timeout=120) for process in processes]
    assert all(done.returncode and "lost contact" in done.stderr for done in ended)


def test_a_folder_that_the_hosts_do_not_share_is_refused(hosts, project):
    project.run.mkdir()
    own_disk = ["sh", "-c", 'mount -t tmpfs tmpfs run && exec "$@"', "sh"]
    ended = list(map(launch.finish, start_on(hosts, project, before_second=own_disk)))
    assert all(done.returncode for done in ended) and sum(done.stderr.count("is not shared") for done in ended) == 1
