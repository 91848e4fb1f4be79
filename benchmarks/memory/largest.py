"""The largest job that each trainer fits into one budget per rank, above an idle process.

python -m benchmarks.memory.largest gpt --offload-path FOLDER --plot docs/reference/largest.png
python -m benchmarks.memory.largest sequence --offload-path FOLDER --memory 128MiB
python -m benchmarks.memory.largest 3dssd

The first adds layers of width 768, at stage 3 on 2 ranks. The second lengthens one sample for each of 2 ranks, and the
third adds full-size clouds, on one rank of DeepSpeed. With no folder, the trainers that need one are left out.
Each answer has been run and has fitted. A larger size has been run too, and has not, unless its state
would pass --disk.
"""

import argparse
import fnmatch
import functools
import math
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.command import mebibytes, print_row, print_table
from zerotrain.bench.peers import PEERS, row_names
from zerotrain.config.read.files import find_config, read_config
from zerotrain.config.read.resolving import override
from zerotrain.runtime.allocator import host_memory
from zerotrain.runtime.launch import launching
from zerotrain.utils.sizes import parse_size


class Trainer(NamedTuple):
    backend: str
    keys: dict[str, Any]
    # In place of the search's `step`, where a trial takes minutes.
    step: float | None = None

    @property
    def needs_a_folder(self) -> bool:
        return "engine.offload" in self.keys or "engine.offload_activations" in self.keys


class Search(NamedTuple):
    """`grown` are the keys whose largest value is sought, from the two sizes in `first`, to within `step`."""

    config: str
    keys: dict[str, Any]
    ranks: int
    grown: tuple[str, ...]
    first: tuple[int, int]
    step: float
    trainers: dict[str, Trainer]


_BYTES_A_PARAMETER = 16
_NVME = "DeepSpeed, its NVMe offload"
_ON_DISK: dict[str, Any] = {"engine.offload": "all"}
_INPUTS_ON_DISK: dict[str, Any] = {"engine.offload_activations": True}
SEARCHES = {
    "gpt": Search(
        "gpt/25m",
        {"model.width": 768, "model.heads": 12, "engine.zero": 3, "data.batch_size_per_rank": 1},
        ranks=2,
        grown=("model.layers",),
        first=(2, 8),
        step=0,
        trainers={
            "zerotrain, on disk": Trainer("torch", _ON_DISK, step=0.05),
            "zerotrain, 8-bit moments": Trainer("torch", {"optimizer.state_bits": 8}),
            "zerotrain": Trainer("torch", {}),
            _NVME: Trainer(_NVME, _ON_DISK, step=0.05),
            **{peer: Trainer(peer, {}) for peer in row_names(PEERS)},
        },
    ),
    "sequence": Search(
        "gpt/synthetic",
        {
            "model.layers": 24,
            "model.heads": 2,
            "engine.zero": 3,
            "engine.recompute": ["blocks"],
            "data.batch_size_per_rank": 1,
        },
        ranks=2,
        grown=("data.train.length", "model.context"),
        first=(1024, 2048),
        step=0.05,
        trainers={
            "recomputing alone": Trainer("torch", {}),
            "with inputs on disk": Trainer("torch", _INPUTS_ON_DISK),
            "with tiles too": Trainer("torch", _INPUTS_ON_DISK | {"engine.tile": ["blocks.*.feed_forward"]}),
        },
    ),
    "3dssd": Search(
        "3dssd/synthetic",
        {
            "model.samples": [4096, 512, 256],
            "data.train.num_points": 16384,
            "data.train.objects": 6,
            "data.train.point_range": [0, -16, -3, 32, 16, 1],
            "data.val": None,
            "engine.zero": 2,
        },
        ranks=1,
        grown=("data.batch_size",),
        first=(1, 4),
        step=0.1,
        trainers={
            "zerotrain": Trainer("deepspeed", {}),
            "the plain model": Trainer("deepspeed", {"model.type": "benchmarks.memory.largest:plain_3dssd"}),
        },
    ),
}


def plain_3dssd(**settings: Any) -> Any:
    from tests.perception.layers.plain import as_plain
    from zerotrain.recipes.ssd3d import SSD3D

    return as_plain(SSD3D(**settings))


def measure(search: Search, trainer: Trainer, folder: Path, size: int) -> dict[str, Any]:
    from zerotrain.bench import rows, sweep
    from zerotrain.bench.isolation import run_isolated
    from zerotrain.bench.measure import Effort

    values = override(
        read_config(find_config(search.config)), search.keys | trainer.keys | dict.fromkeys(search.grown, size)
    )
    backend = "deepspeed" if trainer.backend == _NVME else trainer.backend
    (cell,) = sweep.make_cells(values, {"backend": [backend], "batch_size": [None], "ranks": [search.ranks]})
    # The optimizer's state is made in the first step, so the second has the peak.
    effort = Effort(steps=1, warmup=1)
    if trainer.backend == _NVME:
        assert cell.config
        work = functools.partial(_measure_nvme, effort)
        cell.repeats.append(run_isolated(work, cell.config, search.ranks, folder / cell.log))
    else:
        cell.repeats.append(sweep.measure_cell(cell, effort, folder))
    row = rows.make_row(cell)
    peak = rows.peak_bytes(row)
    print(f"{trainer.backend}, {search.grown[0]}={size}: {mebibytes(peak)} MiB", file=sys.stderr)
    return row | {"size": size, "peak": peak}


def _measure_nvme(effort: Any, config: Any) -> Any:
    from benchmarks.harness.peers import deepspeed_nvme

    return deepspeed_nvme.measure(effort, config)


def largest(run: Callable[[int], dict[str, Any]], search: Search, budget: int, parameters: float) -> dict[str, Any]:
    """Memory is nearly linear in the size, so the line through the two nearest results says what to try next.

    No model of more `parameters` is tried.
    """
    tried = [run(size) for size in search.first]
    small, large = tried
    growth = (large["parameters"] - small["parameters"]) / (large["size"] - small["size"])
    limit = large["size"] + (parameters - large["parameters"]) / growth if growth else math.inf
    while True:
        fits = max((row for row in tried if row["peak"] <= budget), key=lambda row: row["size"])
        over = [row for row in tried if row["peak"] > budget and row["size"] > fits["size"]]
        other = min(over or tried, key=lambda row: row["size"])
        least = fits["size"] + max(1, math.floor(search.step * fits["size"]))
        most = other["size"] - 1 if over else limit
        if least > most:
            return fits
        slope = (fits["peak"] - other["peak"]) / (fits["size"] - other["size"])
        guess = fits["size"] + (budget - fits["peak"]) // slope
        tried.append(run(int(min(max(guess, least), most))))


def draw(found: dict[str, dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.4), dpi=130, layout="constrained")
    axes = figure.subplots()
    colours = ["#0072b2" if "zerotrain" in name else "0.65" for name in found]
    bars = axes.barh(list(found), [row["parameters"] / 1e6 for row in found.values()], color=colours)
    axes.bar_label(bars, fmt="{:,.0f}M", padding=3)
    axes.set(xlabel="Parameters, in millions", title=title)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("search", choices=SEARCHES)
    parser.add_argument("--memory", default="1280MiB")
    parser.add_argument("--plot", type=Path, help="draw the numbers of parameters into this file")
    parser.add_argument("--offload-path", help="a folder on a local disk")
    parser.add_argument("--disk", default="48GB", help="the most state to put there, over all ranks")
    parser.add_argument("--only", default="*", metavar="PATTERN", help="the trainers to measure")
    arguments = parser.parse_args()
    search = SEARCHES[arguments.search]
    budget = parse_size(arguments.memory, "--memory")
    on_disk = parse_size(arguments.disk, "--disk") / _BYTES_A_PARAMETER
    found = {}
    host_memory.prefer_huge_pages()
    launching.share_cores(search.ranks)
    print_table(["Trainer", search.grown[0], "Parameters", "Peak, MiB", "Step, s"], [])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "logs").mkdir()
        for name in fnmatch.filter(search.trainers, arguments.only):
            trainer = search.trainers[name]
            if trainer.needs_a_folder and not arguments.offload_path:
                continue
            if trainer.needs_a_folder:
                trainer = trainer._replace(keys=trainer.keys | {"engine.offload_path": arguments.offload_path})
            most = on_disk if "engine.offload" in trainer.keys else math.inf
            own = search._replace(step=trainer.step or search.step)
            row = largest(functools.partial(measure, own, trainer, Path(folder)), own, budget, most)
            found[name] = row
            seconds = f"{row['step_seconds_median']:.1f}"
            print_row([name, row["size"], f"{row['parameters'] / 1e6:,.0f}M", mebibytes(row["peak"]), seconds])
    if arguments.plot:
        title = f"The largest GPT in {mebibytes(budget)} MiB per rank, on {search.ranks} CPU ranks"
        draw(found, title, arguments.plot)


if __name__ == "__main__":
    main()
