"""Runs real commands in real processes."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

REPO = Path(__file__).resolve().parent.parent
# The files there have no names, so all tests share it. The folder for temporary files may lie in memory.
OFFLOAD_PATH = str(REPO / ".offload_cache")
_PASSED_ON = ("HOME", "LANG", "TMPDIR", "XDG_CACHE_HOME", "ZEROTRAIN_CACHE", "CUDA_HOME", "LD_LIBRARY_PATH")
GPUS = torch.cuda.device_count()
# Most tests need more ranks than a machine has GPUs, so they hide them. Pass this as `env` to show them.
WITH_GPUS = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPUS))))}


def environment(**extra):
    """A minimal one, as `colossalai run` prints all of it when a rank fails."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    packages = os.pathsep.join(filter(None, [str(REPO), os.environ.get("PYTHONPATH")]))
    fixed = dict(PATH=path, PYTHONPATH=packages, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    fixed |= {"CUDA_VISIBLE_DEVICES": ""} if GPUS else {}
    return {name: os.environ[name] for name in _PASSED_ON if name in os.environ} | fixed | extra


def offload_descriptors():
    """Those of this process's files in OFFLOAD_PATH."""
    links = Path("/proc/self/fd").iterdir()
    return sorted(int(link.name) for link in links if link.resolve().parent == Path(OFFLOAD_PATH))


def start(*words, cwd=REPO, env=None, **settings):
    """Start a command in a process group of its own, with its output piped."""
    streams = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) | settings
    words = [str(word) for word in words]
    return subprocess.Popen(words, cwd=cwd, env=environment(**env or {}), text=True, process_group=0, **streams)


def finish(process, timeout=600):
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, 9)
        raise
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*words, ok=True, timeout=600, **settings):
    """Run a command to its end. It must succeed, or with `ok=False` fail."""
    done = finish(start(*words, **settings), timeout)
    assert (done.returncode == 0) == ok, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def zerotrain(*words, **settings):
    return run(sys.executable, "-m", "zerotrain", *words, **settings)


def records(run_folder, split="train"):
    lines = (Path(run_folder) / "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["split"] == split]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
