"""What really runs, for run.json and for the block printed at the start."""

import logging
from pathlib import Path
from typing import Any

import torch

from zerotrain.engine.engine import Engine
from zerotrain.runtime import devices
from zerotrain.runtime.mesh import ranks
from zerotrain.training.job.job import Job, Outcome
from zerotrain.training.run.provenance import versions
from zerotrain.training.run_folder.folder import shown
from zerotrain.utils.patterns import select
from zerotrain.utils.phrases import many

log = logging.getLogger(__name__)


def describe_run(job: Job) -> dict[str, Any]:
    engine = job.config.engine
    entries = job.engine.state.entries
    parameters = [entries[name] for name, _ in job.engine.model.named_parameters()]
    return {
        "id": job.progress.id,
        "backend": engine.backend,
        "zero": engine.zero,
        "precision": engine.precision,
        "half_weights": engine.half_weights,
        "offload": engine.offload,
        "world_size": ranks.size(),
        "device": devices.name(),
        "communication": torch.distributed.get_backend(),
        **job.engine.describe(),
        "parameters": sum(entry.numel for entry in parameters),
        "trainable_parameters": sum(entries[name].numel for name in job.engine.state.trainable()),
        "batch_size": job.batch_size,
        "steps": job.total_steps,
        "resumed_from_step": job.progress.step,
        "versions": versions(str(engine.backend)),
    }


def start_block(job: Job, run: dict[str, Any], folder: Path) -> str:
    engine = job.config.engine
    split = job.source.split
    extras = {
        "half weights": engine.half_weights,
        f"offload {engine.offload}": engine.offload != "none",
        "synchronised BatchNorm": run["sync_bn"],
        "TF32": run["tf32"] and devices.on_gpu(),
        f"recompute {' '.join(engine.recompute)}": engine.recompute,
        f"compile {' '.join(engine.compile)}": engine.compile,
    }
    frozen = run["parameters"] - run["trainable_parameters"]
    threads = many(torch.get_num_threads(), "thread")
    epochs = f", {float(job.total_steps / job.steps_per_epoch):.3g} epochs" if job.source.length else ""
    rows = {
        "model": f"{type(job.engine.model).__name__}, {run['parameters']:,} parameters"
        + (f", {frozen:,} frozen" if frozen else ""),
        "engine": f"{engine.backend}, ZeRO {engine.zero} ({run['engine']})",
        "optimizer": f"{run['optimizer']}, lr {job.engine.lr:g}, {job.config.schedule.type} schedule",
        "precision": ", ".join([engine.precision, *(text for text, on in extras.items() if on)]),
        "ranks": f"{ranks.size()} on {run['device']}, {run['communication']}, {threads} each",
        "data": f"{job.source.describe()}; batch {split.batch_size}, {split.share} per rank"
        + (f" in {split.accumulate} micro-batches" if split.accumulate > 1 else ""),
        "length": f"{many(job.total_steps, 'step')}{epochs}"
        + (f"; resumed from step {job.progress.step}" if job.progress.step else ""),
        "folder": shown(folder),
    }
    lines = [f"  {name:<10}{text}" for name, text in [*rows.items(), *(("note", note) for note in run["notes"])]]
    return "\n".join([f"zerotrain {run['versions']['zerotrain']}, torch {run['versions']['torch']}", *lines])


def say_what_is_optimised(engine: Engine, outcome: Outcome) -> None:
    """After the first step, on all ranks."""
    own = [(list(losses.entries), losses.summed) for losses in outcome.losses], engine.objective.optimised
    everyones = ranks.all_gather_object(own)
    passes = [found for of_rank, _ in everyones for found in of_rank]
    names = list(dict.fromkeys(name for entries, _ in passes for name in entries))
    summed = set().union(*(traced for _, traced in everyones)) or {name for _, chosen in passes for name in chosen}
    if names and engine.objective.patterns:
        select(names, engine.objective.patterns, "train.loss")
    if len(names) > 1:
        logged = ", ".join(name for name in names if name not in summed)
        optimised = " + ".join(name for name in names if name in summed)
        only_logged = f" Only logged: {logged}." if logged else ""
        log.info(f"Optimising {optimised}.{only_logged} train.loss can change that.")
