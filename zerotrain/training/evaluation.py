"""Scores the model on data.val, sharded over all ranks, with each sample counted once."""

import copy
import functools
import itertools
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from zerotrain.config.checking import suggestion
from zerotrain.config.schema import BestMetric, Config
from zerotrain.data.batches import self_contained, to_device
from zerotrain.data.fetcher import Fetcher, MicroBatch
from zerotrain.data.loader import load
from zerotrain.data.stream import Draw
from zerotrain.engines.engine import Engine
from zerotrain.errors import InputError
from zerotrain.runtime import devices, guard, ranks, seeds
from zerotrain.training.job import build_dataset, build_seeded
from zerotrain.training.own_loss import learn_objective, loss_record, mean_losses


class Evaluator:
    """With no metric, the score is the model's own loss entries."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.dataset = build_dataset(config, "val")
        spec = config.evaluation.metric
        self.metric = None if spec is None else build_seeded(config, spec, "evaluation.metric")
        if self.metric is not None:
            self._require("process", "Evaluation")
            self._require("compute", "Evaluation")
        per_rank = config.data.batch_size_per_rank or (config.data.batch_size or 1) // ranks.size()
        self._training_size = max(1, per_rank // config.engine.accumulate)
        self.batch_size = config.evaluation.batch_size or self._training_size
        self._seconds = 0.0

    def run(self, engine: Engine, results: Path | None = None, drawings: Path | None = None) -> dict[str, float]:
        """The scores on every rank, with those of the moving average as `ema/KEY` if the engine keeps one.

        For the weights themselves, the metric writes result files to `results` and draws into `drawings`.
        """
        for folder, method, flag in [(results, "write", "--results"), (drawings, "draw", "--draw")]:
            if folder:
                self._require(method, flag)
                folder.mkdir(parents=True, exist_ok=True)
        scores = self._pass(engine, results, drawings)
        if engine.ema:
            with engine.averaged():
                scores |= of_the_average(self._pass(engine))
        return scores

    def _pass(self, engine: Engine, results: Path | None = None, drawings: Path | None = None) -> dict[str, float]:
        records, seconds = self.collect(engine, len(self.dataset), drawings)
        scoring = functools.partial(self._score, records if ranks.rank() == 0 else None, seconds, results)
        with seeds.state_kept():
            scores = guard.attempt("computing the scores", scoring, dispensable=True)
        # A stop signal that comes after the scores must not throw them away.
        guard.agree(may_stop=guard.agree(scores is None, may_stop=False)[0])
        return ranks.broadcast_object(scores or {})

    def collect(self, engine: Engine, count: int, drawings: Path | None = None) -> tuple[list[Any], float]:
        """The records of the first `count` samples, in order and on rank 0, and the model's seconds for them."""
        size, fetcher = self.batch_size, Fetcher(self.dataset, self.config.train.seed, key="data.val")
        batches = [[Draw(0, i) for i in range(start, min(start + size, count))] for start in range(0, count, size)]
        mine = batches[ranks.rank() :: ranks.size()]
        records: list[tuple[int, Any]] = []
        self._seconds, workers = 0.0, min(self.config.data.workers, len(mine))
        with engine.evaluating(), seeds.state_kept(), load(fetcher, mine, workers) as loaded:
            if self.metric is None:
                learn_objective(engine, fetcher, batches[0][: self._training_size])
            # A rank with no batch left still lends the others its shards.
            for _, draws in itertools.zip_longest(batches[:: ranks.size()], mine, fillvalue=list[Draw]()):
                samples = fetcher.name([draw.sample for draw in draws])
                micro_batch = guard.attempt(f"reading {samples}", next, loaded, None, dispensable=True)
                predicting = functools.partial(self._predict, engine.model, micro_batch)
                found = engine.infer(functools.partial(guard.attempt, f"predicting {samples}", predicting))
                if found is not None:
                    scoring = functools.partial(self._records, engine, found, micro_batch, drawings)
                    records += guard.attempt(f"scoring {samples}", scoring, dispensable=True) or []
                guard.agree()
        everyones = [record for of_rank in ranks.gather_object(records) for record in of_rank]
        return [record for _, record in sorted(everyones, key=lambda pair: pair[0])], ranks.all_sum(self._seconds)[0]

    def compute(self, records: Sequence[Any]) -> Any:
        return mean_losses(records) if self.metric is None else self.metric.compute(records)

    def with_spare_metric(self) -> "Evaluator | None":
        """A twin whose metric shares no state with this one's, if there can be one."""
        twin = copy.copy(self)
        try:
            spec = copy.deepcopy(self.config.evaluation.metric)
        except Exception:  # An object's own way of being copied may raise anything.
            return None
        with seeds.state_kept():
            twin.metric = build_seeded(self.config, spec, "evaluation.metric")
        return twin

    def _predict(self, model: Any, micro_batch: MicroBatch | None) -> tuple[Any, Any] | None:
        if micro_batch is None:
            return None
        seeds.seed_all(seeds.derive("evaluation", self.config.train.seed, micro_batch.samples[0]))
        batch = to_device(micro_batch.batch, devices.current())
        started = time.perf_counter()
        output = (model if self.metric is None else getattr(model, "predict", model))(batch)
        devices.synchronize()
        self._seconds += time.perf_counter() - started
        return output, batch

    def _records(self, engine: Engine, found: tuple[Any, Any], micro_batch: Any, drawings: Path | None) -> list[Any]:
        (output, batch), samples = found, micro_batch.samples
        if self.metric is None:
            return [(samples[0], loss_record(engine, output, micro_batch))]
        records = list(self.metric.process(output, batch))
        if len(records) != len(samples):
            raise InputError(f"evaluation.metric's process gave {len(records)} records for {len(samples)} samples.")
        records = self_contained(records)
        if drawings:
            self.metric.draw(output, batch, drawings)
        return list(zip(samples, records, strict=True))

    def _score(self, records: list[Any] | None, seconds: float, results: Path | None) -> dict[str, float]:
        if records is None:
            return {}
        if results:
            self.metric.write(records, results)  # type: ignore[union-attr]
        return as_scores(self.compute(records), seconds / len(self.dataset))

    def _require(self, method: str, user: str) -> None:
        if not hasattr(self.metric, method):
            raise InputError(f"{user} needs an evaluation.metric with a `{method}` method.")


def as_scores(found: Any, seconds_per_sample: float) -> dict[str, float]:
    """What a metric's `compute` returned, as numbers by name."""
    if not hasattr(found, "items"):
        raise InputError(f"evaluation.metric's compute must return a dict of numbers, not {type(found).__name__}.")
    scores = {}
    for name, value in found.items():
        try:
            scores[str(name)] = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f'evaluation.metric\'s score "{name}" must be one number, not a {type(value).__name__}. '
                f'Give each value a name of its own, such as "{name}/0".'
            ) from None
    return scores | {"inference_seconds_per_sample": seconds_per_sample}


def of_the_average(scores: Mapping[str, float]) -> dict[str, float]:
    return {f"ema/{name}": value for name, value in scores.items()}


def best_score(scores: Mapping[str, float], best: BestMetric) -> float:
    if best.key not in scores:
        raise InputError(f'checkpoint.best.key: no score is called "{best.key}". {suggestion(best.key, scores)}')
    return scores[best.key]
