"""Uses trained weights on joined ranks: `eval` and `predict`."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from zerotrain.checkpoint.sources import Source
from zerotrain.checkpoint.store import open_weights
from zerotrain.config.schema import Config
from zerotrain.engines import reuse
from zerotrain.engines.engine import Engine
from zerotrain.engines.loading import load_weights
from zerotrain.errors import InputError
from zerotrain.protocols import has
from zerotrain.runtime import guard, watchdog
from zerotrain.training import agreement
from zerotrain.training.evaluation import Evaluator, Pictures
from zerotrain.training.job import build_engine, build_seeded, classes_of, ready
from zerotrain.training.prediction import Predictor
from zerotrain.weights.choice import Choice, Weights

log = logging.getLogger(__name__)


def evaluate(config: Config, weights: Weights, results: Path | None, draw: Path | None) -> dict[str, float]:
    source = _open(weights)
    evaluator = Evaluator(config)
    if any(has(part.dataset, "use_classes") for part in evaluator.sets):
        evaluator.use_classes(source.classes or _classes_of_training(config))
    datasets = {part.key: part.dataset for part in evaluator.sets}
    with _loaded(config, source, weights.choice, datasets) as engine:
        return evaluator.run(engine, results, Pictures(draw) if draw else None, bar=True)


def predict(config: Config, weights: Weights, inputs: Any, out: Path, draw: bool) -> None:
    source = _open(weights)
    predictor = Predictor(config, inputs, out, draw)
    if has(predictor.dataset, "use_classes"):
        ready(predictor.dataset, predictor.key, source.classes or _classes_of_training(config))
    with _loaded(config, source, weights.choice, {predictor.origin: predictor.dataset}) as engine:
        predictor.run(engine)


def _open(weights: Weights) -> Source:
    return open_weights(weights.path, weights.ema, weights.best, weights.choice.first_parts)


def _classes_of_training(config: Config) -> list[str] | None:
    """For weights that do not name theirs."""
    spec = config.data.train
    # Pasting would first cut the objects out of every frame.
    spec = {key: value for key, value in spec.items() if key != "augmentations"} if isinstance(spec, dict) else spec
    try:
        return classes_of(build_seeded(config, spec, "data.train"))
    except InputError:
        log.warning(
            "The weights do not name their classes, and data.train is not at hand to tell. Their order is not checked."
        )
        return None


@contextlib.contextmanager
def _loaded(config: Config, source: Source, choice: Choice, datasets: dict[str, Any]) -> Iterator[Engine]:
    # What is excluded, or left out of checkpoints, keeps the values that the model is built with.
    if isinstance(model := config.model, nn.Module) and not (choice.exclude or hasattr(model, "not_in_checkpoints")):
        reuse.take_back(model)
    with contextlib.closing(build_engine(config, not choice.exclude, next(iter(datasets.values())))) as engine:
        agreement.for_inference(config, engine.model, datasets, source)
        load_weights(engine.state, source, True, choice)
        with watchdog.watching(config.engine.timeout, ()), guard.plainly():
            yield engine
