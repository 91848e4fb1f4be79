"""Trains a tiny model for two steps with the real command, and names the fix for what goes wrong."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from zerotrain.doctor.finding import Finding
from zerotrain.engine.backends import support
from zerotrain.runtime import devices

_CONFIG = {
    "model": {"type": "gpt", "layers": 2, "width": 16, "heads": 2, "context": 8},
    "data": {"train": {"type": "synthetic_tokens", "samples": 8, "length": 8}, "batch_size": 4},
    "train": {"steps": 2, "tensorboard": False},
}
_KEPT_LINES = 3

_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "SLURM_PROCID")
# What the output says -> the fix. The first match wins.
_FIXES = {
    r"address for: |Unable to find interface": "Unset GLOO_SOCKET_IFNAME, or set it to a name from `ip link`.",
    r"ModuleNotFoundError|ImportError|undefined symbol": "{install}",
    r"No space left|No space is left": "Make room in {scratch} and /dev/shm, or set TMPDIR to a folder that has some.",
    r"Permission denied|Read-only file|Not a directory": "Set ZEROTRAIN_CACHE and TMPDIR to writable folders.",
    r"SIGKILL|[Oo]ut of memory": "Free some memory: a rank needs about 1 GiB of it, and of its GPU's.",
    r"FSDP requires CUDA": "This torch shards only on GPUs. Run pip install --upgrade torch, or train with --zero 1.",
    r"SIGILL": "A cached kernel was built for another CPU. Delete the kernels folder of zerotrain's cache.",
    r"CUDA_HOME|nvcc": "Install the CUDA toolkit of torch's version, and set CUDA_HOME to it.",
    r"NCCL": "Run again with NCCL_DEBUG=INFO. NCCL_P2P_DISABLE=1, or a container's --shm-size=1g, often cures it.",
}


def try_engine(backend: str, timeout: float) -> Iterator[Finding]:
    if devices.count() == 1:
        # Two ranks cannot share a GPU.
        yield _smoke_test(f"1 rank on {backend}, GPU", backend, 1, timeout)
        yield _smoke_test(f"2 ranks on {backend}, CPU", backend, 2, timeout, CUDA_VISIBLE_DEVICES="")
    else:
        yield _smoke_test(f"2 ranks on {backend}", backend, 2, timeout)


def _smoke_test(check: str, backend: str, ranks: int, timeout: float, **environment: str) -> Finding:
    with tempfile.TemporaryDirectory(prefix="zerotrain-doctor-") as scratch:
        config = Path(scratch, "trial.json")
        run = Path(scratch, "run")
        config.write_text(json.dumps(_CONFIG))
        words = [sys.executable, "-m", "zerotrain", "train", str(config), "--work-dir", str(run)]
        words += ["--backend", backend, "--nproc", str(ranks)]
        # Inside a launcher's job, the run would take itself for one of its ranks.
        inherited = {key: value for key, value in os.environ.items() if key not in _RANK_VARIABLES}
        try:
            # Killing the command at the timeout ends its ranks too.
            done = subprocess.run(
                words, env=inherited | environment, capture_output=True, errors="replace", timeout=timeout, check=False
            )
        except subprocess.TimeoutExpired:
            fix = "Raise --timeout if a kernel was being built. If it still hangs, export GLOO_SOCKET_IFNAME=lo."
            return Finding(check, "failed", f"no result within {timeout:g} s", fix)
        if done.returncode:
            return diagnose(check, backend, done.stderr.strip() or f"exit status {done.returncode}")
        described = json.loads((run / "run.json").read_text())
    optimizer = described["optimizer"].rpartition(".")[2]
    detail = f"{described['engine']}, {optimizer}, {described['communication']}"
    notes = " ".join(described["notes"])
    if notes:
        return Finding(check, "warning", f"{detail}. {notes}")
    return Finding(check, "ok", detail)


def diagnose(check: str, backend: str, output: str) -> Finding:
    """The last lines of a failed run, with the fix."""
    said = [line.strip() for line in output.splitlines() if line.strip() and not line.startswith("  ")]
    detail = " ".join(said[-_KEPT_LINES:]).replace("Traceback (most recent call last): ", "")
    again = f"See the whole error: zerotrain train gpt/synthetic --steps 2 --nproc 2 --backend {backend}"
    fix = next((fix for pattern, fix in _FIXES.items() if re.search(pattern, detail)), again)
    return Finding(check, "failed", detail, fix.format(install=support.INSTALL[backend], scratch=tempfile.gettempdir()))
