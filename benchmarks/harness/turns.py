"""The hook with which `benchmarks.speed.against` holds a rank between steps.

It imports nothing of zerotrain, so it runs under any commit, wherever that keeps its modules.
"""

import json
import socket
import time
from pathlib import Path
from typing import Any

import psutil


class Turns:
    """Tells what the rank has used so far, and waits to be let go on."""

    def __init__(self, address: str) -> None:
        self._address = address
        # Hooks are built before the model.
        self._idle = _status("RssAnon")

    def before_train(self, run: Any) -> None:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self._address)
            self._line = connection.makefile("rw")
        self._tell()
        self._line.readline()

    def after_step(self, run: Any, result: Any) -> None:
        self._tell(result.loss)
        self._line.readline()

    def after_train(self, run: Any) -> None:
        self._tell()

    def _tell(self, loss: float | None = None) -> None:
        # Libraries are paged in as a process runs, whatever the model.
        peak = _status("VmHWM") - _status("RssFile") - self._idle
        told = {
            "cpu": time.process_time(),
            "peak": peak,
            "loss": loss,
            "read": psutil.Process().io_counters().read_bytes,
        }
        print(json.dumps(told), file=self._line, flush=True)


def _status(field: str) -> int:
    """In bytes."""
    rest = Path("/proc/self/status").read_text().partition(f"{field}:")[2]
    return 1024 * int(rest.split()[0])
