"""Logs a run to Weights & Biases."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from zerotrain.config.references import map_leaves
from zerotrain.config.withheld import masked
from zerotrain.errors import InputError, require
from zerotrain.protocols import RunStart
from zerotrain.training.writers.meters import numbers_of
from zerotrain.utils.spelling import suggestion

log = logging.getLogger(__name__)

# Its service would otherwise keep the program from ending, for as long as the server is out of reach.
_FINISH_SECONDS = 25.0
# The arguments that it shows with the run.
_PUBLISHED = {"config", "notes", "tags"}


class WandbWriter:
    """Its keys are the arguments of `wandb.init`, such as `project`, `entity` and `mode`."""

    def __init__(self, **arguments: Any) -> None:
        self.wandb = require("wandb", "wandb")
        self.arguments = arguments
        known = inspect.signature(self.wandb.init).parameters
        for key in arguments:
            if key not in known:
                raise InputError(f"The wandb writer has no key {key}. {suggestion(key, known)}")

    def open(self, start: RunStart) -> None:
        # The terminal is zerotrain's, and the command line may hold what the config hides.
        settings = {"console": "off", "x_disable_meta": True, "finish_timeout": _FINISH_SECONDS}
        usual = {"id": start.id, "resume": "allow", "name": start.work_dir.name, "dir": start.work_dir}
        arguments = usual | {"reinit": "create_new"} | self.arguments
        arguments["settings"] = settings | (self.arguments.get("settings") or {})
        for key in _PUBLISHED & arguments.keys():
            arguments[key] = map_leaves(arguments[key], masked)
        self.run = self.wandb.init(**arguments)
        self.run.config.update(start.config, allow_val_change=True)
        log.info(f"Weights & Biases has this run at {self.run.url or Path(self.run.dir).parent}.")

    def write(self, records: Sequence[Mapping[str, Any]]) -> None:
        for record in records:
            self.run.log(numbers_of(record), step=record["step"])

    def write_pictures(self, step: int, pictures: Mapping[str, Path]) -> None:
        self.run.log({f"pictures/{name}": self.wandb.Image(str(path)) for name, path in pictures.items()}, step=step)

    def write_texts(self, step: int, texts: Mapping[str, Sequence[Mapping[str, str]]]) -> None:
        for split, samples in texts.items():
            columns = list(dict.fromkeys(name for sample in samples for name in sample))
            rows = [[sample.get(name, "") for name in columns] for sample in samples]
            self.run.log({f"texts/{split}": self.wandb.Table(columns=columns, data=rows)}, step=step)

    def close(self, status: str) -> None:
        if status == "stopped":
            self.run.mark_preempting()
        # With 0, it would take a run that was stopped for a finished one.
        self.run.finish(exit_code=0 if status == "finished" else 1)
