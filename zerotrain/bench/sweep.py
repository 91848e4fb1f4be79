"""The grid of settings, and running each of its cells several times."""

import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from zerotrain.bench.fresh import UNSUPPORTED, CellFailure, run_fresh
from zerotrain.bench.measure import Effort, Measurement, measure_job
from zerotrain.config.resolving import check_config, override
from zerotrain.config.schema import Config
from zerotrain.errors import InputError


@dataclass
class Cell:
    """One choice of settings, and what came of it. It has no config if the settings contradict each other."""

    settings: dict[str, Any]
    config: Config | None = None
    repeats: list[Measurement] = field(default_factory=list)
    failure: CellFailure | None = None

    @property
    def name(self) -> str:
        words = [f"{key}-{value}" for key, value in self.settings.items() if value]
        return re.sub(r"[^\w-]+", "", "_".join(words))[:200]


def make_cells(values: Mapping[str, Any], axes: Mapping[str, Sequence[Any]]) -> list[Cell]:
    """Every combination of `axes`, which are "ranks", "batch_size" and engine keys. A batch size may be None."""
    cells = []
    for combination in itertools.product(*axes.values()):
        cell = Cell(dict(zip(axes, combination, strict=True)))
        changes = {f"engine.{key}": value for key, value in cell.settings.items() if key not in ("ranks", "batch_size")}
        if cell.settings["batch_size"]:
            changes["data.batch_size"] = cell.settings["batch_size"]
        try:
            cell.config = check_config(override(values, changes))
            cell.settings["batch_size"] = cell.config.data.global_batch(cell.settings["ranks"])
        except InputError as error:
            cell.failure = CellFailure(UNSUPPORTED, str(error))
        cells.append(cell)
    return cells


def sweep(cells: Sequence[Cell], effort: Effort, repeats: int, folder: Path, profile: bool) -> None:
    """Fill in the cells. Repeats are interleaved, so that a busy spell of the machine falls on all alike."""
    # A thread must not be alive when ranks are forked.
    tqdm.monitor_interval = 0
    with tqdm(list(itertools.product(range(repeats), cells)), desc="bench", unit="run", leave=False) as runs:
        for repeat, cell in runs:
            if cell.failure or cell.config is None:
                continue
            nproc = cell.settings["ranks"]
            runs.set_postfix_str(f"{cell.config.engine.backend} {cell.config.engine.zero}")
            trace = folder / f"{cell.name}.trace.json" if profile and repeat == 0 else None
            threads = effort.threads or max(1, len(os.sched_getaffinity(0)) // nproc)
            work = functools.partial(measure_job, dataclasses.replace(effort, trace=trace, threads=threads))
            try:
                cell.repeats.append(run_fresh(work, cell.config, nproc, folder / "logs" / f"{cell.name}.log"))
            except CellFailure as failure:
                cell.failure = failure
