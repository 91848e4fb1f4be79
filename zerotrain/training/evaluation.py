"""Scores the model on data.val, sharded over all ranks, with each sample counted once."""

import functools
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from zerotrain.config.schema import Config
from zerotrain.data.batches import to_device
from zerotrain.data.loader import Fetcher, MicroBatch, load
from zerotrain.data.stream import Draw
from zerotrain.engines.engine import Engine
from zerotrain.engines.losses import parse_losses
from zerotrain.errors import InputError
from zerotrain.runtime import devices, ranks, seeds
from zerotrain.training.job import build_dataset, build_seeded, loss_weight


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
        self.batch_size = config.evaluation.batch_size or max(1, per_rank // config.engine.accumulate)

    def run(self, engine: Engine, results: Path | None = None, drawings: Path | None = None) -> dict[str, float]:
        """The scores, on every rank. The metric writes result files to `results` and draws into `drawings`."""
        for folder, method, flag in [(results, "write", "--results"), (drawings, "draw", "--draw")]:
            if folder:
                self._require(method, flag)
                folder.mkdir(parents=True, exist_ok=True)
        engine.equalise_buffers()
        with seeds.state_kept():
            records, seconds = self._collect(engine, drawings)
            everyones = [record for of_rank in ranks.gather_on_first(records) for record in of_rank]
            in_order = [record for _, record in sorted(everyones, key=lambda pair: pair[0])]
            scores = ranks.from_first(self._score(in_order, results) if ranks.rank() == 0 else {})
        return {**scores, "inference_seconds_per_sample": ranks.sums(seconds)[0] / len(self.dataset)}

    def _collect(self, engine: Engine, drawings: Path | None) -> tuple[list[tuple[int, Any]], float]:
        count, size = len(self.dataset), self.batch_size
        batches = [[Draw(0, i) for i in range(start, min(start + size, count))] for start in range(0, count, size)]
        mine = batches[ranks.rank() :: ranks.size()]
        records: list[tuple[int, Any]] = []
        seconds = 0.0
        with load(Fetcher(self.dataset, self.config.train.seed), mine, self.config.data.workers) as loaded:
            for micro_batch in loaded:
                seeds.seed_all(seeds.derive("evaluation", self.config.train.seed, micro_batch.samples[0]))
                batch = to_device(micro_batch.batch, devices.current())
                started = time.perf_counter()
                output = engine.infer(functools.partial(self._predictor(engine.model), batch))
                devices.synchronize()
                seconds += time.perf_counter() - started
                records += self._records(engine.model, output, batch, micro_batch)
                if drawings:
                    self.metric.draw(output, batch, drawings)  # type: ignore[union-attr]
        if len(mine) * ranks.size() < len(batches):
            # The others still need this rank's shards for their last batch.
            engine.infer(lambda: None)
        return records, seconds

    def _predictor(self, model: Any) -> Any:
        return model if self.metric is None else getattr(model, "predict", model)

    def _records(self, model: Any, output: Any, batch: Any, micro_batch: MicroBatch) -> list[tuple[int, Any]]:
        samples = micro_batch.samples
        if self.metric is None:
            losses = parse_losses(output, devices.current())
            values = {name: float(value) for name, value in {**losses.entries, "loss": losses.total}.items()}
            return [(samples[0], (loss_weight(model, micro_batch), values))]
        records = list(self.metric.process(output, batch))
        if len(records) != len(samples):
            raise InputError(f"evaluation.metric's process gave {len(records)} records for {len(samples)} samples.")
        return list(zip(samples, to_device(records, "cpu"), strict=True))

    def _score(self, records: list[Any], results: Path | None) -> dict[str, float]:
        if self.metric is None:
            return _weighted_means(records)
        if results:
            self.metric.write(records, results)
        return {str(name): float(value) for name, value in self.metric.compute(records).items()}

    def _require(self, method: str, user: str) -> None:
        if not hasattr(self.metric, method):
            raise InputError(f"{user} needs an evaluation.metric with a `{method}` method.")


def _weighted_means(records: list[tuple[float, dict[str, float]]]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    weights: dict[str, float] = defaultdict(float)
    for weight, values in records:
        for name, value in values.items() if weight else ():
            sums[name] += weight * value
            weights[name] += weight
    return {name: sums[name] / weights[name] for name in sums}
