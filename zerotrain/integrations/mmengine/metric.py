"""An mmengine evaluator as a zerotrain metric."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from mmengine.evaluator import BaseMetric, Evaluator
from mmengine.registry import DATASETS, EVALUATOR

from zerotrain.integrations.mmengine.hooks import AUTO_SCORE, is_loss
from zerotrain.integrations.mmengine.library import as_one_rank, building, moved
from zerotrain.integrations.mmengine.portable import unpack
from zerotrain.runtime import console

log = logging.getLogger(__name__)


class MMEngineMetric:
    """`config` is a `val_evaluator`. For the older protocol it is `dict(dataset=..., ...)`, and the data set scores.

    With `first_score`, the first score is given again as "save_best". "rising" negates it if it is a loss.
    """

    def __init__(
        self,
        config: Any,
        root: str | None = None,
        data_root: str | None = None,
        scope: str = "mmengine",
        imports: Any = None,
        first_score: Literal["as_it_is", "rising"] | None = None,
    ) -> None:
        self._first_score = first_score
        with building("val_evaluator", scope, imports):
            self.evaluator = _evaluator(unpack(moved(config, data_root, root)))
        parts = (self.evaluator, *self.evaluator.metrics)
        self._has_own_evaluate = any(type(p).evaluate not in (Evaluator.evaluate, BaseMetric.evaluate) for p in parts)

    def process(self, predictions: Sequence[Any], batch: dict[str, Any]) -> list[Any]:
        """A metric may keep any number of results for a batch, so they all travel with its first sample."""
        if batch["metainfo"] is not None:
            self.evaluator.dataset_meta = batch["metainfo"]
        self.evaluator.process(data_samples=predictions, data_batch=batch["data"])
        kept = [list(metric.results) for metric in self.evaluator.metrics]
        for metric in self.evaluator.metrics:
            metric.results.clear()
        others = [None] * (len(predictions) - 1)
        return [kept, *others]

    def compute(self, records: list[Any]) -> dict[str, float]:
        scores: dict[str, float] = {}
        with console.chatter():
            found = self._evaluate(records)
        for name, value in found.items():
            scores |= _numbers(name, value)
        if self._first_score:
            # A metric may give no score at all, as when nothing was detected.
            name, first = next(iter(scores.items()), ("", math.nan))
            is_negated = self._first_score == "rising" and is_loss(name)
            scores[AUTO_SCORE] = -first if is_negated else first
        return scores

    def _evaluate(self, records: list[Any]) -> dict[str, Any]:
        metrics = self.evaluator.metrics
        batches = [kept for kept in records if kept]
        results = []
        for i in range(len(metrics)):
            results.append([result for kept in batches for result in kept[i]])
        if self._has_own_evaluate:
            for metric, own in zip(metrics, results, strict=True):
                metric.results = own
            with as_one_rank():
                return dict(self.evaluator.evaluate(len(records)))
        found = {}
        for metric, own in zip(metrics, results, strict=True):
            for name, value in metric.compute_metrics(own).items():
                found[f"{metric.prefix}/{name}" if metric.prefix else name] = value
        return found


class _ScoredByDataset(BaseMetric):
    def __init__(self, dataset: dict[str, Any], **arguments: Any) -> None:
        super().__init__(prefix="")
        self.dataset = DATASETS.build(dataset)
        self.arguments = arguments

    def process(self, _batch: Any, predictions: Sequence[Any]) -> None:
        self.results += predictions

    def compute_metrics(self, results: list[Any]) -> dict[str, Any]:
        return self.dataset.evaluate(results, **self.arguments)


def _evaluator(config: Any) -> Any:
    if isinstance(config, Mapping) and "metrics" in config:
        return EVALUATOR.build({"type": "Evaluator", **config})
    if isinstance(config, Mapping) and "type" not in config and "dataset" in config:
        return Evaluator(_ScoredByDataset(**config))
    return Evaluator(config)


def _numbers(name: str, value: Any) -> dict[str, float]:
    """A list of scores, such as one per class, becomes name/0, name/1 and so on."""
    try:
        numbers = np.asarray(value, dtype=float).ravel().tolist()
    except (TypeError, ValueError):
        log.warning(f"The score {name} is not a number, and is left out.")
        return {}
    if len(numbers) == 1:
        return {name: numbers[0]}
    return {f"{name}/{i}": number for i, number in enumerate(numbers)}
