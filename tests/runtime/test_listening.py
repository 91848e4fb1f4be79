"""What the ranks of a job on one host listen on, as the system reports it."""

import ipaddress
import json
import os
from pathlib import Path

import psutil
import pytest

from tests.launch import free_port
from tests.runtime.srun import STEP
from zerotrain.runtime.mesh import rendezvous

HOOKS = {"hooks": [dict(type=f"{__name__}:Look")], "checkpoint.background": True, "train.steps": 1}
LOOPBACK = dict(MASTER_ADDR="127.0.0.1", WORLD_SIZE="2")


class Look:
    def after_train(self, run):
        sockets = [found.laddr for found in psutil.Process().net_connections() if found.status == psutil.CONN_LISTEN]
        interfaces = [os.environ.get(f"{library}_SOCKET_IFNAME") for library in ("GLOO", "NCCL")]
        Path(f"listening{run.rank}.json").write_text(json.dumps([sockets, interfaces]))


def choose_no_interface():
    del os.environ["GLOO_SOCKET_IFNAME"]


def ports_on_loopback(project, rank):
    sockets, interfaces = json.loads((project.folder / f"listening{rank}.json").read_text())
    assert sockets and all(ipaddress.ip_address(address).is_loopback for address, _ in sockets), sockets
    assert interfaces == ["lo", "lo"]
    return [port for _, port in sockets]


@pytest.mark.parametrize("count", [1, 2])
def test_ranks_that_zerotrain_starts(project, count):
    project.configure(HOOKS)
    project.train("--nproc", count, prepare=choose_no_interface)
    for rank in range(count):
        ports_on_loopback(project, rank)


@pytest.mark.parametrize(
    ("variables", "rank_variable", "keeps_its_port"),
    [
        (LOOPBACK, "RANK", True),
        # This name of the host is not known to be loopback until it is resolved.
        (STEP | dict(SLURM_STEP_NODELIST="127.1"), "SLURM_PROCID", True),
        # The variables speak of two hosts, and both turn out to be this one.
        (LOOPBACK | dict(LOCAL_WORLD_SIZE="1"), "RANK", False),
    ],
)
def test_ranks_that_a_launcher_starts(project, variables, rank_variable, keeps_its_port):
    project.configure(HOOKS)
    port = free_port()
    job = variables | dict(MASTER_PORT=str(port))
    ranks = [project.start(env=job | {rank_variable: rank}, prepare=choose_no_interface) for rank in "01"]
    for done in [rank.wait() for rank in ranks]:
        assert done.returncode == 0, done.stderr
    assert (port in ports_on_loopback(project, 0)) == keeps_its_port
    ports_on_loopback(project, 1)


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        (dict(MASTER_ADDR="localhost"), "127.0.0.1"),
        (dict(MASTER_ADDR="::1"), "::1"),
        (dict(MASTER_ADDR="gpu7", LOCAL_SIZE="4"), "127.0.0.1"),
        (dict(MASTER_ADDR="gpu7"), None),
        # The first of two hosts may call itself localhost.
        (dict(MASTER_ADDR="localhost", LOCAL_WORLD_SIZE="2"), None),
        (dict(RANK="0", SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="4", SLURM_STEP_TASKS_PER_NODE="2(x2)"), None),
    ],
)
def test_the_store_stays_open_to_hosts_that_may_come(monkeypatch, variables, address):
    monkeypatch.setattr(os, "environ", variables | dict(WORLD_SIZE="4"))
    assert rendezvous._loopback_address(4) == address
