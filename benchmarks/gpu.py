"""The GPU tests, the peers with MFU, and the largest GPT that trains with offload, within a time budget.

Each part runs in a process of its own, which is ended when its share of the budget is spent.
"""

import argparse
import contextlib
import functools
import itertools
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

import psutil
import torch

from benchmarks.arena import DEFAULT, TUNED, ZEROTRAIN, Arena, make_config, mebibytes, print_row, print_table
from benchmarks.memory import count_parameters
from benchmarks.speed import measure
from zerotrain.bench.fresh import OUT_OF_MEMORY, CellFailure
from zerotrain.bench.measure import Effort, measure_job
from zerotrain.bench.rows import peak_bytes, summarise
from zerotrain.cli import options
from zerotrain.config.schema import Config
from zerotrain.engines import support

# Part -> the share of the budget that is spent when it must end. Time that one leaves goes to the next.
_DEADLINES = {"tests": 0.35, "peers": 0.75, "largest": 0.98}
# Dense bf16 TFLOPS, from NVIDIA's data sheets. The first name that matches counts.
_PEAK_TFLOPS = {"H100 PCIe": 756.0, "H100 NVL": 835.0, "H100": 989.0, "H200 NVL": 835.0, "H200": 989.0, "A100": 312.0}
# With offload the host holds masters, two moments and a gradient in fp32, and a half copy in transit.
_HOST_BYTES_PER_PARAMETER = 20


def shape(layers: int, width: int, length: int, batch: int, vocabulary: int) -> dict[str, Any]:
    model = {"layers": layers, "width": width, "heads": max(1, width // 128), "context": length}
    settings = {f"model.{key}": value for key, value in (model | {"vocabulary": vocabulary}).items()}
    data = {"data.train.length": length, "data.train.vocabulary": vocabulary, "data.batch_size_per_rank": batch}
    return settings | data


def flops_per_token(config: Config) -> float:
    """Forward and backward, with attention and without recomputation: appendix B of the PaLM paper."""
    model = config.model
    return 6 * count_parameters(config) + 12 * model["layers"] * model["width"] * config.data.train["length"]


def peers(arguments: argparse.Namespace) -> None:
    size = shape(1, 32, 8, 1, 64) if arguments.rehearse else shape(24, 1024, 1024, 8, 50304)
    effort = Effort(1, 1) if arguments.rehearse else Effort(10, 3)
    header = ["Backend", "Stage", "Side", "Step, ms", "Tokens/s per rank", "MFU", "Peak MiB"]
    print_table(header, [])
    # What matters most comes first, as the budget may end the list.
    cases = [("torch", 0), ("deepspeed", 2), ("colossalai", 2), ("torch", 3), ("deepspeed", 3), ("colossalai", 3)]
    with Arena() as arena:
        for sides, (backend, zero) in itertools.product([(ZEROTRAIN, TUNED), (DEFAULT,)], cases):
            settings = size | {"engine.recompute": [], "engine.half_weights": zero > 0}
            config = make_config("gpt/1b", settings, backend, zero)
            tokens = size["data.batch_size_per_rank"] * size["data.train.length"]
            for side in sides if backend in arguments.backend else ():
                row = summarise([measure(arena, side, effort, config, arguments.nproc)])
                rate = tokens / row["step_seconds_median"]
                peak = arguments.peak_tflops
                mfu = f"{rate * flops_per_token(config) / (peak * 1e12):.1%}" if peak else "-"
                figures = [f"{row['step_seconds_median'] * 1e3:.1f}", f"{rate:,.0f}", mfu, mebibytes(peak_bytes(row))]
                print_row([backend, zero, side.name, *figures])


def largest(arguments: argparse.Namespace) -> None:
    """Go down from the largest size that the host's memory allows, until one trains."""
    sizes = [(48, 7168), (40, 5120), (32, 4096), (24, 4096), (32, 3072), (32, 2560), (24, 2048)]
    shapes = [shape(2, 64, 8, 1, 64)] if arguments.rehearse else [shape(*size, 1024, 1, 50304) for size in sizes]
    backend = arguments.backend[0]
    offload = "all" if backend == "torch" else "optimizer"
    with Arena() as arena:
        for settings in shapes:
            config = make_config("gpt/1b", settings | {"engine.offload": offload}, backend, 3)
            parameters = count_parameters(config)
            name = f"{parameters / 1e6:,.1f}M parameters on {backend}, stage 3, offload {offload}"
            if parameters * _HOST_BYTES_PER_PARAMETER > psutil.virtual_memory().available:
                print(f"{name}: not tried, as the host has too little memory.", flush=True)
                continue
            try:
                run = arena.run(ZEROTRAIN, functools.partial(measure_job, Effort(1, 1)), config, arguments.nproc)
            except CellFailure as failure:
                if failure.status != OUT_OF_MEMORY:
                    raise
                print(f"{name}: out of memory.", flush=True)
                continue
            memory = f"{mebibytes(run.device_bytes or 0)} MiB on the GPU, {mebibytes(run.host_bytes)} MiB on the host"
            print(f"{name}: trains, in {run.step_seconds[0]:.2f} s a step, with {memory} per rank.")
            return
    sys.exit("No size trained.")


def run_until(words: Sequence[str], deadline: float) -> str:
    """Run a command, and say how it ended."""
    with subprocess.Popen(words) as process:
        try:
            return "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
        except subprocess.TimeoutExpired:
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            return "cut short by the time budget"


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny models, to try the command without a GPU")
    parser.add_argument("--minutes", type=float, default=10.0, help="the time budget (10)")
    parser.add_argument("--backend", type=options.list_of(support.BACKENDS))
    parser.add_argument("--nproc", type=options.count, default=max(torch.cuda.device_count(), 1))
    parser.add_argument("--peak-tflops", type=float, help="of one GPU, for MFU; known for A100, H100 and H200")
    parser.add_argument("--only", choices=["peers", "largest"], help="run one part, with no time budget")
    arguments = parser.parse_args(argv)
    if not arguments.rehearse and not torch.cuda.is_available():
        parser.error("this machine shows no GPU. --rehearse tries the command on the CPU.")
    arguments.backend = arguments.backend or list(filter(support.is_installed, support.BACKENDS))
    if arguments.only and torch.cuda.is_available() and not arguments.peak_tflops:
        name = torch.cuda.get_device_name()
        arguments.peak_tflops = next((peak for known, peak in _PEAK_TFLOPS.items() if known in name), None)
    return arguments


def main(argv: Sequence[str]) -> int:
    started, arguments = time.monotonic(), _parse(argv)
    if arguments.only:
        {"peers": peers, "largest": largest}[arguments.only](arguments)
        return 0
    endings = {}
    for part, share in _DEADLINES.items():
        print(f"\n## {part}\n", flush=True)
        words = ["pytest", "-q", "-m", "gpu"] if part == "tests" else ["benchmarks.gpu", *argv, "--only", part]
        endings[part] = run_until([sys.executable, "-m", *words], started + share * arguments.minutes * 60)
    print("\n" + "".join(f"{part}: {ending}\n" for part, ending in endings.items()), end="")
    if not torch.cuda.is_available():
        print("This was a rehearsal: the GPU tests were skipped, and the figures mean nothing.")
    return int(set(endings.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
