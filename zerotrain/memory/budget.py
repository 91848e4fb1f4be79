"""Applies `engine.memory` to a training run."""

import logging
from pathlib import Path
from typing import Any

import psutil

from zerotrain.config.read.resolving import to_json, with_engine
from zerotrain.config.schema import Config, EngineConfig
from zerotrain.errors import InputError
from zerotrain.memory.planner import Choice, Plan, Room, given_keys, make_plan
from zerotrain.memory.probe import warm_up
from zerotrain.runtime import devices
from zerotrain.runtime.allocator import host_memory
from zerotrain.runtime.disk.folder import free_bytes, offload_folder
from zerotrain.runtime.launch import launching
from zerotrain.runtime.mesh import ranks
from zerotrain.training.run_folder.folder import default_folder, run_of
from zerotrain.training.run_folder.ledger import stored_config
from zerotrain.utils.sizes import format_size

log = logging.getLogger(__name__)

_DEFAULTS = EngineConfig()


def apply_budget(config: Config, name: str, resume: bool | Path = False) -> Config:
    """`config` with the plan's choices filled in, or as it is if it sets no `engine.memory`.

    All ranks call this once they have joined and agreed on `engine.backend`. `name` and `resume` are the run's.
    """
    if config.engine.memory is None:
        return config
    on_gpu = devices.on_gpu()
    settings: dict[str, Any] = {}
    if not on_gpu:
        if config.engine.allocator == "fast":
            raise InputError('On a CPU, engine.memory rules out engine.allocator="fast", which keeps all pages.')
        # The estimates are of this allocator. With the pool, what numpy holds may come on top of a past peak.
        host_memory.tune_allocator("lean")
        settings["allocator"] = "lean"
    warm_up(config)
    outcome: dict[str, Any] | str = {}
    if ranks.rank() == 0:
        plan = make_plan(config, given_keys(config), ranks.size(), on_gpu, room_of_a_rank(config.engine))
        earlier = _earlier_choice(config, plan, _resumed_folder(config.work_dir, name, resume))
        outcome = _announce(plan, earlier) if earlier else _choose(plan)
    outcome = ranks.broadcast_object(outcome)
    if isinstance(outcome, str):
        raise InputError(outcome)
    return with_engine(config, **settings, **outcome)


def room_of_a_rank(engine: EngineConfig) -> Room:
    """An even share of what is free on this host. The others are taken to be alike."""
    sharing = launching.local_world_size()
    host = psutil.virtual_memory().available / sharing
    if engine.offload_path is None:
        return Room(host)
    return Room(host, free_bytes(offload_folder(engine.offload_path)) / sharing)


def _choose(plan: Plan) -> dict[str, Any] | str:
    """The settings, or why there are none."""
    choice = plan.recommended
    if choice is None:
        return plan.shortfall()
    if choice.change and plan.probe.has_batch_norm:
        return (
            f"Only a choice that changes the result fits {format_size(plan.budget or 0)} per rank. {choice.change} "
            f"Raise engine.memory, or set engine.accumulate={choice.engine.accumulate} yourself."
        )
    return _announce(plan, choice)


def _announce(plan: Plan, choice: Choice) -> dict[str, Any]:
    log.info(
        f"Plan for {format_size(plan.budget or 0)} per rank: {choice.describe()}. "
        f"The predicted peak is {format_size(choice.memory.peak)}."
    )
    if choice.change:
        log.warning(f"{choice.change} That changes the result, and no other choice fits the budget.")
    return choice.settings


def _resumed_folder(work_dir: str | None, name: str, resume: bool | Path) -> Path | None:
    if isinstance(resume, Path):
        return run_of(resume)
    if not resume:
        return None
    return Path(work_dir or default_folder(name, resuming=True))


def _earlier_choice(config: Config, plan: Plan, folder: Path | None) -> Choice | None:
    """A resumed run keeps its choices for the same budget. A few MiB either way could otherwise tip them."""
    engine = stored_config(folder).get("engine") if folder else None
    if not isinstance(engine, dict):
        return None
    for choice in plan.allowed:
        # A value from the environment is stored as its reference.
        stored = to_json(with_engine(config, **choice.settings))["engine"]
        is_same = all(engine.get(key, getattr(_DEFAULTS, key)) == stored[key] for key in (*choice.settings, "memory"))
        if is_same and choice.memory.peak <= (plan.budget or 0):
            return choice
    return None
