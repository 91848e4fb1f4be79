"""Reads the job that `srun` started, so that each of its tasks is a rank."""

import os
import re

_FIRST_PORT = 15000
_PORTS = 15000


def adopt_task() -> None:
    """Give a task the variables that torchrun would. Those that are set already stay."""
    # A batch script has a task number and a job's count too, but only `srun` makes a step.
    place = os.environ.get("SLURM_PROCID")
    count = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    if place is None or count == "1" or not is_task(default=True):
        return
    step = int(os.environ.get("SLURM_JOB_ID", 0)) * 97 + int(os.environ.get("SLURM_STEP_ID", 0))
    variables = {"RANK": place, "WORLD_SIZE": count, "LOCAL_RANK": os.environ.get("SLURM_LOCALID", "0")}
    variables["MASTER_PORT"] = str(_FIRST_PORT + step % _PORTS)
    hosts = os.environ.get("SLURM_STEP_NODELIST")
    if hosts:
        variables["MASTER_ADDR"] = first_host(hosts)
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def is_task(default: bool = False) -> bool:
    """Whether the ranks are SLURM's tasks, and not what another launcher started inside one."""
    for ours, theirs in [("RANK", "SLURM_PROCID"), ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")]:
        matches = os.environ[ours] == os.environ.get(theirs) if ours in os.environ else default
        if not matches:
            return False
    return True


def cores_per_task(allowed: int) -> int:
    """Of the `allowed` cores. SLURM may have bound the task to its own, or left all tasks on all of the job's."""
    tasks = tasks_on_this_host() or int(os.environ["SLURM_STEP_NUM_TASKS"])
    even = int(os.environ.get("SLURM_CPUS_ON_NODE", allowed)) // tasks
    return min(allowed, int(os.environ.get("SLURM_CPUS_PER_TASK", even)))


def tasks_on_this_host() -> int | None:
    counts = tasks_per_host(os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if not counts:
        return None
    return counts[min(int(os.environ.get("SLURM_NODEID", 0)), len(counts) - 1)]


def first_host(hosts: str) -> str:
    """For example, gpu03 of "gpu[03-05,9],login1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def tasks_per_host(counts: str) -> list[int]:
    """For example, [8, 8, 4] of "8(x2),4"."""
    tasks = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
        tasks += [int(count)] * int(repeats or 1)
    return tasks
