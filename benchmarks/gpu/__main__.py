"""The GPU tests, the Triton kernels, 3DSSD, a GPT beside the bare engines, and the largest GPT that offload trains.

Each row runs in other processes, which are ended when its time is spent. A row that fails ends nothing else.
"""

import argparse
import platform
import sys
import time
from collections.abc import Sequence

import torch

from benchmarks.gpu import checks, gpt, points
from benchmarks.gpu.table import Table
from zerotrain.cli import options
from zerotrain.engine.backends import support
from zerotrain.runtime import devices

_PARTS = {
    "kernels": checks.kernels,
    "tests": checks.tests,
    "triton": points.triton,
    "3dssd": points.ssd3d,
    "peers": gpt.peers,
    "largest": gpt.largest,
}
# The most that a part may take. These are shares of the whole budget, so slow builds cannot shorten the tests.
_OF_THE_BUDGET = {"kernels": 0.45, "tests": 0.37}
# And these of the time that is left when it starts.
_OF_THE_REST = {"triton": 0.15, "3dssd": 0.3, "peers": 0.65, "largest": 1.0}
# In a long table, a row that hangs is ended after this share of the budget.
_OF_A_ROW = {"3dssd": 0.1, "peers": 0.1}
# Dense bf16 TFLOPS, from NVIDIA's data sheets. The first name that matches counts.
_PEAK_TFLOPS = {"H100 PCIe": 756.0, "H100 NVL": 835.0, "H100": 989.0, "H200 NVL": 835.0, "H200": 989.0, "A100": 312.0}


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny models, to try the command without a GPU")
    parser.add_argument("--minutes", type=float, default=10.0, help="the time budget (10)")
    parser.add_argument("--backend", type=options.list_of(support.BACKENDS))
    parser.add_argument("--nproc", type=options.count, default=max(devices.count(), 1))
    parser.add_argument("--peak-tflops", type=float, help="of one GPU, for MFU; known for A100, H100 and H200")
    parser.add_argument("--only", type=options.list_of(list(_PARTS)), help="run these parts, with no time budget")
    arguments = parser.parse_args(argv)
    if not arguments.rehearse and not devices.on_gpu():
        parser.error("this machine shows no GPU. --rehearse tries the command on the CPU.")
    arguments.backend = arguments.backend or list(filter(support.is_installed, support.BACKENDS))
    return arguments


def _timed_table(device: str, part: str, budget: float, end: float) -> Table:
    now = time.monotonic()
    if part in _OF_THE_BUDGET:
        deadline = min(now + _OF_THE_BUDGET[part] * budget, end)
    else:
        deadline = min(now + _OF_THE_REST[part] * (end - now), end)
    return Table(device, deadline, _OF_A_ROW.get(part, 1.0) * budget)


def main(argv: Sequence[str]) -> int:
    started = time.monotonic()
    arguments = _parse(argv)
    device = devices.name() if devices.on_gpu() else "CPU"
    budget = arguments.minutes * 60
    known_peak = next((peak for name, peak in _PEAK_TFLOPS.items() if name in device), None)
    arguments.peak_tflops = arguments.peak_tflops or known_peak
    print(f"{arguments.nproc} x {device}, Python {platform.python_version()}, torch {torch.__version__}")
    endings = {}
    for part in arguments.only or _PARTS:
        print(f"\n## {part}\n", flush=True)
        table = Table(device) if arguments.only else _timed_table(device, part, budget, started + budget)
        try:
            _PARTS[part](table, arguments)
            endings[part] = table.ending
        except Exception as error:
            endings[part] = f"failed ({type(error).__name__}: {error})"
    print()
    for part, ending in endings.items():
        print(f"{part}: {ending}")
    print(f"This took {time.monotonic() - started:.0f} s.")
    if arguments.rehearse:
        print(f"It was a rehearsal with tiny models on the {device}, and its figures mean nothing.")
    return 0 if set(endings.values()) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
