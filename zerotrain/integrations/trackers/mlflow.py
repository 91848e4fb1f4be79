"""Logs a run to MLflow."""

import json
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from zerotrain.config.references import map_leaves
from zerotrain.config.withheld import masked
from zerotrain.errors import InputError, require
from zerotrain.protocols import RunStart
from zerotrain.training.writers.meters import numbers_of

log = logging.getLogger(__name__)

_ID_TAG = "zerotrain.id"
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LONGEST_NAME = 250
_LONGEST_VALUE = 500


class MlflowWriter:
    """`tracking_uri` is by default MLflow's own choice, and `name` the run folder's."""

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        name: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self.mlflow = require("mlflow", "mlflow")
        self.tracking_uri = tracking_uri
        self.name = name
        self.tags = tags or {}
        self.experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "zerotrain"
        # A retry's jitter would be drawn from the generator that the samples and the model are seeded with.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")

    def open(self, start: RunStart) -> None:
        client = self.mlflow.MlflowClient(self.tracking_uri)
        self.client = client
        known = client.get_experiment_by_name(self.experiment)
        if known and known.lifecycle_stage != "active":
            raise InputError(
                f'MLflow\'s experiment "{self.experiment}" is deleted. Restore it with `mlflow experiments restore '
                f"--experiment-id {known.experiment_id}`, or give the writer another `experiment`."
            )
        experiment = known.experiment_id if known else client.create_experiment(self.experiment)
        earlier = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{start.id}'", max_results=1)
        tags = {**map_leaves(dict(self.tags), masked), _ID_TAG: start.id}
        if earlier:
            run = earlier[0]
        else:
            run = client.create_run(experiment, tags=tags, run_name=self.name or start.work_dir.name)
        self.run = run.info.run_id
        client.update_run(self.run, "RUNNING")
        # A parameter cannot be changed, so each start's config is kept as a file too.
        new = {name: value for name, value in _flat(start.config) if name not in run.data.params}
        client.log_batch(self.run, params=[self.mlflow.entities.Param(*pair) for pair in new.items()])
        # Steps that run again after a kill are the same as before, and would be shown twice.
        history = client.get_metric_history(self.run, "train/loss")
        self._held = {(metric.step, metric.value) for metric in history if metric.step > start.step}
        self._unsent: RunStart | None = start
        log.info(f'MLflow has this run as {self.run}, in the experiment "{self.experiment}".')

    def write(self, records: Sequence[Mapping[str, Any]]) -> None:
        now = int(1000 * time.time())
        metrics = []
        for record in records:
            if record["split"] == "train" and (record["step"], record["loss"]) in self._held:
                continue
            for name, value in numbers_of(record).items():
                metrics.append(self.mlflow.entities.Metric(_allowed(name), value, now, record["step"]))
        self.client.log_batch(self.run, metrics=metrics)
        # After the numbers, since the store of files may be out of reach while the tracking server is not.
        start = self._unsent
        self._unsent = None
        if start:
            self.client.log_dict(self.run, start.config, f"config/step_{start.step:08d}.json")

    def write_pictures(self, step: int, pictures: Mapping[str, Path]) -> None:
        for name, path in pictures.items():
            self.client.log_artifact(self.run, str(path), Path(f"pictures/step_{step:08d}", name).parent.as_posix())

    def write_texts(self, step: int, texts: Mapping[str, Sequence[Mapping[str, str]]]) -> None:
        for split, samples in texts.items():
            text = json.dumps(samples, indent=2, ensure_ascii=False)
            self.client.log_text(self.run, text, f"texts/step_{step:08d}/{_allowed(split)}.json")

    def close(self, status: str) -> None:
        self.client.set_terminated(self.run, _STATUS[status])


def _flat(value: Any, *place: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _flat(item, *place, key)
    else:
        text = value if isinstance(value, str) else json.dumps(value)
        yield _allowed(".".join(place)), text[:_LONGEST_VALUE]


def _allowed(name: str) -> str:
    """MLflow refuses a whole batch for one name such as "AP@0.5", or one that is not a plain path."""
    parts = re.sub(r"[^\w./ :-]", "_", name[:_LONGEST_NAME]).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
