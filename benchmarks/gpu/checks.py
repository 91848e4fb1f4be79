"""Builds the engines' kernels, and runs the GPU tests."""

import argparse
import functools
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

import psutil

from benchmarks.gpu.table import Table
from benchmarks.worker import Worker, kill
from zerotrain.bench.fresh import FAILED, CellFailure
from zerotrain.engines import support
from zerotrain.runtime import console, devices

_REPO = Path(__file__).resolve().parents[2]
_REPORT_SECONDS = 5
# Backend, kernel -> the module and the function that provide it, and that function's arguments.
_KERNELS = {
    ("deepspeed", "FusedAdam"): ("adam", "provide_kernel", False),
    ("deepspeed", "DeepSpeedCPUAdam"): ("adam", "provide_kernel", True),
    ("colossalai", "HybridAdam, host"): ("hybrid_adam", "provide_cpu_kernel"),
    ("colossalai", "HybridAdam, CUDA"): ("hybrid_adam", "provide_cuda_kernel"),
}


def kernels(table: Table, arguments: argparse.Namespace) -> None:
    """All at once and ahead of the rest, which would otherwise wait for each in turn."""
    table.start("Backend", "Kernel", "Seconds")
    wanted = [key for key in _KERNELS if key[0] in arguments.backend]
    wanted = [key for key in wanted if devices.on_gpu() or "CUDA" not in key[1]]
    with ThreadPoolExecutor(len(_KERNELS)) as threads:
        list(threads.map(lambda key: table.add(key, functools.partial(_time_build, key)), wanted))


def _time_build(key: tuple[str, str], seconds: float | None) -> list[str]:
    started = time.monotonic()
    with closing(Worker()) as worker:
        if reason := worker.call(_provide, key[0], *_KERNELS[key], timeout=seconds):
            raise CellFailure(FAILED, reason)
    return [f"{time.monotonic() - started:.0f}"]


def _provide(backend: str, module: str, function: str, *arguments: object) -> str | None:
    with console.muted():
        return getattr(importlib.import_module(f"{support.adapter_module(backend)}.{module}"), function)(*arguments)


def tests(table: Table, _arguments: argparse.Namespace) -> None:
    chosen = ["-m", "gpu"] if devices.on_gpu() else ["--rehearse-gpu"]
    # One worker for each engine's cases, and one for the rest.
    workers = min(len(support.BACKENDS) + 1, len(os.sched_getaffinity(0)))
    words = ["pytest", "-q", "--tb=short", *chosen, "-n", str(workers), "--dist", "loadgroup"]

    table.start("Command", "Seconds")
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        table.add([" ".join(words)], functools.partial(_time_pytest, words, output))
        output.seek(0)
        print("\n" + output.read(), end="", flush=True)


def _time_pytest(words: list[str], output: IO[str], seconds: float | None) -> list[str]:
    started = time.monotonic()
    with subprocess.Popen([sys.executable, "-m", *words], cwd=_REPO, stdout=output, stderr=output) as process:
        try:
            if status := process.wait(seconds):
                raise CellFailure(FAILED, f"exit status {status}")
        except subprocess.TimeoutExpired:
            descendants = psutil.Process(process.pid).children(recursive=True)
            # Interrupted, it still reports the tests that have ended.
            process.send_signal(signal.SIGINT)
            kill(descendants)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_REPORT_SECONDS)
            process.kill()
            raise TimeoutError from None
    return [f"{time.monotonic() - started:.0f}"]
