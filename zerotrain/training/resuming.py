"""Puts a run back as a checkpoint has it, and says what has changed since."""

import dataclasses
import json
import logging
from collections.abc import Iterator
from typing import Any

from zerotrain.checkpoint import store
from zerotrain.checkpoint.sources import CheckpointSource
from zerotrain.config import upgrade
from zerotrain.config.files import read_config, shipped_config
from zerotrain.config.resolving import check_config, override, to_json
from zerotrain.config.schema import CONFIG_VERSION, Config
from zerotrain.engines.loading import load_checkpoint
from zerotrain.errors import InputError
from zerotrain.training.progress import Progress
from zerotrain.training.trainer import Trainer

log = logging.getLogger(__name__)

_UNSET = object()
_PLACES = ("work_dir", "import_paths")
_EXPECTED = ("train.steps", "train.epochs", "engine.")
# The sections that decide what is learnt, and how it is scored.
_RECIPE = ("model", "data", "train", "optimizer", "schedule", "ema", "evaluation", "checkpoint", "sparsity")
_LEAST = {"model": {"type": ""}, "data": {"train": {"type": ""}, "batch_size": 1}, "train": {"steps": 1}}


def starting_point(config: Config, name: str, source: CheckpointSource) -> tuple[Config, Progress]:
    """The config to go on with, and how far the run has come. `name` is the config's."""
    stored = source.manifest.config
    progress = Progress.of_checkpoint(source.manifest.progress)
    if progress.began_with == CONFIG_VERSION or not stored:
        return config, progress
    if "config_version" not in stored:
        _refuse_scrambled(source)
        if changes := list(upgrade.what_changes(stored)):
            log.warning(f"From here on, {'; '.join(changes)}.")
    log.info(
        "An earlier release began this run, and it keeps the defaults and the shipped settings that it began with. "
        "To train on with today's, start a run from this one with --finetune."
    )
    if shipped := shipped_config(name, config.import_paths):
        config = _as_it_was_shipped(config, check_config(read_config(shipped)), stored)
    return upgrade.with_former_departures(upgrade.with_former_defaults(config, stored)), progress


def _refuse_scrambled(source: CheckpointSource) -> None:
    engine = source.manifest.config["engine"]
    options = engine["options"].get("deepspeed", {}).get("zero_optimization", {})
    has_pieces = (
        engine["backend"] == "deepspeed"
        and engine["zero"] in (1, 2)
        and "weights-00001.safetensors" in source.manifest.files
    )
    if has_pieces and options.get("round_robin_gradients"):
        raise InputError(
            f"{source.path} was saved under DeepSpeed's round_robin_gradients, so its tensors lie under each other's "
            "names. It cannot be resumed. Start the run again without that option."
        )


def _as_it_was_shipped(config: Config, shipped: Config, stored: dict[str, Any]) -> Config:
    """The stored settings, with the changes that `config` makes to the `shipped` one of today."""
    now = to_json(config)
    changes = dict(_differences(to_json(shipped), now, ""))
    values = override(now | {section: stored[section] for section in _RECIPE if section in stored}, changes)
    return dataclasses.replace(check_config(values), given=config.given)


def _differences(old: Any, new: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name, value in new.items():
            yield from _differences(old.get(name), value, f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key, new


def resume(trainer: Trainer, source: CheckpointSource) -> None:
    job, saved = trainer.job, source.manifest.config
    if job.progress.step > job.total_steps:
        raise InputError(f"{source.path} is already past step {job.total_steps}. Raise --steps.")
    trainer.hooks.load_state_dict(load_checkpoint(job.engine.state, source))
    now = to_json(job.config)
    # A key that is newer than the checkpoint had its default then.
    changes = list(_changes(saved, now, to_json(check_config(_LEAST)), ""))
    if "config_version" not in saved:
        changes = [change for change in changes if not upgrade.is_its_own_doing(change.partition(":")[0])]
    if changes:
        say = log.info if all(change.startswith(_EXPECTED) for change in changes) else log.warning
        say("The config differs from the checkpoint's, and the new values apply:\n  " + "\n  ".join(changes))
    if (before := source.manifest.progress.get("samples")) not in (None, job.progress.samples):
        log.warning(
            f"data.train had {before} samples, and now has {job.progress.samples}. The run goes on in epoch "
            f"{job.epoch}, in a new order if it shuffles. A length or a schedule in epochs now counts the new size."
        )
    if source.manifest.idle == "zero" and job.config.optimizer.idle is None:
        log.info(
            'The run goes on with optimizer.idle="zero", as it began: a parameter that a step does not use still '
            'decays. Set optimizer.idle="skip" to leave it alone, as torch does.'
        )
    _review_checkpoints(trainer, saved["checkpoint"], now["checkpoint"])


def _changes(old: Any, new: Any, default: Any, key: str) -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and dict in map(type, new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in (name for name in {**old, **new} if key or name not in _PLACES):
            usual = default.get(name, _UNSET) if isinstance(default, dict) else _UNSET
            yield from _changes(old.get(name, usual), new.get(name, usual), usual, f"{key}.{name}".lstrip("."))
    elif old != new and _shown(old) != _shown(new):
        yield f"{key}: {_shown(old)} -> {_shown(new)}"


def _shown(value: Any) -> str:
    return "not set" if value is _UNSET or value is None else json.dumps(value, ensure_ascii=False)


def _review_checkpoints(trainer: Trainer, old: dict[str, Any], new: dict[str, Any]) -> None:
    progress, folder = trainer.progress, trainer.folder.path
    earlier = [step for step in store.saved_steps(folder) if step <= progress.step]
    if progress.best_step is not None:
        best = store.checkpoint_path(folder, progress.best_step).name
        if new["best"] and new["best"] != old["best"]:
            log.warning(f"checkpoint.best starts afresh. {best} was the best so far, and is no longer kept as such.")
            progress.best_step = progress.best_value = None
        elif progress.best_step not in earlier:
            log.warning(
                f"The best checkpoint so far is {best}, with {progress.best_value:g}. It is not in this folder."
            )
    others = [store.checkpoint_path(folder, step).name for step in earlier if step != progress.best_step]
    if new["keep"] < old["keep"] and others:
        log.warning(
            f"checkpoint.keep is now {new['keep']}, so the coming saves will delete these checkpoints sooner, oldest "
            f"first: {', '.join(others)}. To keep them, stop the run, or copy them elsewhere."
        )
