"""Builds the engines' kernels, and runs the GPU tests."""

import argparse
import functools
import importlib
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil

from benchmarks.gpu.table import Table
from benchmarks.harness.worker import Worker, kill
from zerotrain.bench.isolation import FAILED, CellFailure
from zerotrain.engine.backends import support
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
        reason = worker.call(_provide, key[0], *_KERNELS[key], timeout=seconds)
        if reason:
            raise CellFailure(FAILED, reason)
    return [f"{time.monotonic() - started:.0f}"]


def _provide(backend: str, module: str, function: str, *arguments: object) -> str | None:
    with console.muted():
        provide = getattr(importlib.import_module(f"zerotrain.engine.backends.{backend}.{module}"), function)
        return provide(*arguments)


def tests(table: Table, arguments: argparse.Namespace) -> None:
    """An engine's cases share one launch, so each engine gets one pytest. They run at once."""
    groups = {backend: backend for backend in arguments.backend}
    groups["the rest"] = f"not ({' or '.join(support.BACKENDS)})"
    chosen = ["-m", "gpu"] if devices.on_gpu() else ["--rehearse-gpu"]
    table.start("Tests", "Summary")
    with tempfile.TemporaryDirectory() as folder:

        def add(group: str) -> bool:
            log = Path(folder, group)
            log.touch()
            return table.add([group], functools.partial(_pytest, [*chosen, "-k", groups[group]], log))

        with ThreadPoolExecutor(len(groups)) as threads:
            passed = list(threads.map(add, groups))
        for group, ok in zip(groups, passed, strict=True):
            output = Path(folder, group).read_text(errors="replace")
            if output and not ok:
                print(f"\n### {group}\n\n{output}", end="", flush=True)


def _pytest(flags: list[str], log: Path, seconds: float | None) -> list[str]:
    words = [sys.executable, "-m", "pytest", "-q", "--tb=short", *flags]
    with log.open("w") as output, subprocess.Popen(words, cwd=_REPO, stdout=output, stderr=output) as process:
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            descendants = psutil.Process(process.pid).children(recursive=True)
            # Interrupted, it still reports the tests that have ended.
            process.send_signal(signal.SIGINT)
            kill(descendants)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_REPORT_SECONDS)
            process.kill()
            raise TimeoutError from None
    summaries = re.findall(r"^\d+ \w+.* in [\d.]+s", log.read_text(errors="replace"), re.MULTILINE)
    summary = summaries[-1] if summaries else f"exit status {status}"
    if status:
        raise CellFailure(FAILED, summary)
    return [summary]
