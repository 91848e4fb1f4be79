"""Training from Python. Run the script alone for one rank, or under torchrun or an engine's launcher for several."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zerotrain.config.checking import check_section
from zerotrain.config.resolving import check_config, override, with_engine
from zerotrain.config.schema import Backend, EngineConfig, OptimizerConfig
from zerotrain.engines import support
from zerotrain.engines.engine import Engine
from zerotrain.engines.wrapping import open_engine
from zerotrain.errors import InputError
from zerotrain.memory.budget import apply_budget
from zerotrain.runtime import console, devices, host_memory, launching, ranks, seeds, slurm, watchdog
from zerotrain.training import start
from zerotrain.training.start import TrainResult


def train(
    config: Mapping[str, Any],
    *,
    work_dir: str | Path | None = None,
    resume: bool | str | Path = False,
    finetune: str | Path | None = None,
) -> TrainResult:
    """Train as `zerotrain train` does. Wherever the config takes a `type`, it also takes an object that you built.

    The engine takes over the model's parameters, so read the trained ones from `work_dir / "model.safetensors"`.
    """
    checked = check_config(override(config, {"work_dir": str(work_dir)} if work_dir else {}))
    settings, resume = checked.engine, resume if isinstance(resume, bool) else Path(resume)
    with _as_found(), watchdog.watching(settings.timeout, interactive=True):
        backend = _join(settings)
        with console.captured():
            checked = apply_budget(with_engine(checked, backend=backend), "python", resume)
            return start.train(checked, "python", resume, Path(finetune) if finetune else None)


def wrap(
    model: nn.Module | Callable[[], nn.Module],
    *,
    engine: Mapping[str, Any] | None = None,
    optimizer: Mapping[str, Any] | None = None,
) -> Engine:
    """Put a model under an engine, for a loop of your own. `engine` and `optimizer` are those config sections.

    Given a function that builds the model, stage 3 never holds all of it on one rank.
    """
    settings = check_section(EngineConfig, engine or {}, "engine")
    if settings.memory is not None:
        raise InputError("engine.memory needs the data to plan with. Use zerotrain.train, or `zerotrain plan`.")
    backend = _join(settings)
    return open_engine(
        (lambda: model) if isinstance(model, nn.Module) else model,
        dataclasses.replace(settings, backend=backend),
        check_section(OptimizerConfig, optimizer or {}, "optimizer"),
    )


@contextlib.contextmanager
def _as_found() -> Iterator[None]:
    """The process group stays, since the engines keep hold of it and the program may go on to use it."""
    variables, threads, scheduler = dict(os.environ), torch.get_num_threads(), os.sched_getscheduler(0)
    paths = list(sys.path)
    try:
        with seeds.state_kept(gpu=False), devices.arithmetic_kept():
            yield
    finally:
        os.environ.clear()
        os.environ.update(variables)
        sys.path[:] = paths
        torch.set_num_threads(threads)
        if os.sched_getscheduler(0) != scheduler:
            os.sched_setscheduler(0, scheduler, os.sched_param(0))


def _join(engine: EngineConfig) -> Backend:
    """Join the job, and return the backend that all ranks will use."""
    console.show_messages()
    host_memory.tune_allocator(engine.allocator)
    ranks.join(engine.timeout)
    if slurm.is_task() and "OMP_NUM_THREADS" not in os.environ:
        # torchrun would have limited the threads before the script imported torch.
        launching.share_cores()
        torch.set_num_threads(min(torch.get_num_threads(), int(os.environ["OMP_NUM_THREADS"])))
    return ranks.broadcast_object(engine.backend or support.default_backend(launching.launcher_commands()))
