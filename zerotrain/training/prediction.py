"""Results for unlabelled data."""

import inspect
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from zerotrain.config.building import add_import_paths, check_spec, locate
from zerotrain.config.data import val_split
from zerotrain.config.schema import Config
from zerotrain.config.tokenizer import with_models_tokenizer
from zerotrain.data.batches import self_contained
from zerotrain.data.fetcher import MicroBatch
from zerotrain.engines.engine import Engine
from zerotrain.errors import InputError
from zerotrain.phrases import many
from zerotrain.protocols import has
from zerotrain.runtime import guard, ranks, seeds
from zerotrain.signatures import with_defaults
from zerotrain.training.inference import Inference, build_metric, process, require
from zerotrain.training.job import build_seeded, ready
from zerotrain.training.run_folder import shown

log = logging.getLogger(__name__)

PREDICTIONS, PICTURES = "predictions.pt", "pictures"
_SPLITS = ("test", "val")
_KEY = "the inputs"


class Predictor(Inference):
    """The inputs' data set writes the results if it can, or else the metric. Failing both, the output is saved."""

    def __init__(self, config: Config, inputs: Any, out: Path, draw: bool) -> None:
        dataset = inputs
        # Where the data set's settings come from.
        self.origin = "inputs"
        if isinstance(inputs, str | Path):
            dataset = _read_as_the_config_does(config, Path(inputs))
            self.origin = _reader_key(config)
        super().__init__(config, ready(dataset, _KEY), _KEY)
        self.out, self.draw, self.metric = out, draw, build_metric(config)
        self._by_dataset = has(self.dataset, "write_results")
        self._by_metric = not self._by_dataset and hasattr(self.metric, "write")
        if draw:
            require(self.metric, "draw", "--draw")
        try:
            (out / PICTURES if draw else out).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write to {out}: {error.strerror}. Choose another folder with --out.") from None

    def run(self, engine: Engine) -> None:
        found = self.collect(engine, getattr(engine.model, "predict", engine.model), self._take, bar=True)
        if ranks.rank() == 0 and self._by_metric:
            guard.attempt("writing the results", self.metric.write, found.records, self.out)
        elif ranks.rank() == 0 and not self._by_dataset:
            guard.attempt("writing the results", torch.save, found.records, self.out / PREDICTIONS)
        guard.agree()
        place = self.out if self._by_dataset or self._by_metric else self.out / PREDICTIONS
        log.info(f"Wrote the results for {many(found.samples, 'sample')} to {shown(place)}.")

    def _take(self, output: Any, batch: Any, micro_batch: MicroBatch) -> list[Any]:
        if self.draw:
            self.metric.draw(output, batch, self.out / PICTURES)
        if self._by_dataset:
            self.dataset.write_results(output, batch, self.out)
            return []
        if self._by_metric:
            return process(self.metric, output, batch, micro_batch)
        return self_contained(_by_sample(output, len(micro_batch.samples)))


def _reader_key(config: Config) -> str:
    name = next(iter(config.data.val_sets), None)
    return "data.train" if name is None else f"data.{val_split(name)}"


def _read_as_the_config_does(config: Config, path: Path) -> Any:
    """With the class and the settings of the first validation set, or else of data.train."""
    name, spec = next(iter(config.data.val_sets.items()), (None, config.data.train))
    spec = with_models_tokenizer(spec, config.model)
    key = _reader_key(config)
    split = None if (path := path.expanduser()).exists() else str(path)
    if split not in (None, *_SPLITS):
        raise InputError(f'{path} does not exist. Give a file, a folder, or "test" or "val" for a split of {key}.')
    add_import_paths(config.import_paths)
    factory: Any = locate(spec["type"], key) if isinstance(spec, dict) else spec
    if not isinstance(spec, dict):
        if split == "val" and name is not None:
            return spec
        if split or not has(spec, "for_inputs"):
            raise InputError(f"{key} is an object, which cannot be made to read {path}. Pass a data set as the inputs.")
        return spec.for_inputs(path)
    parameters = inspect.signature(factory).parameters
    if split and ("split" in parameters or "split" in spec):
        spec = spec | {"split": split}
    elif split == "test" or (split and name is None):
        raise InputError(f"{key} has no argument `split`, and so no {split} split. Give a file or a folder.")
    if has(factory, "for_inputs"):
        seeds.seed_all(config.train.seed)
        return factory.for_inputs(None if split else path, **with_defaults(factory, check_spec(spec, key)[1]))
    if not split and "root" not in parameters and "root" not in spec:
        raise InputError(
            f"{key} cannot be made to read {path}. Give {spec['type']} an argument `root` for the data's place, "
            "or a classmethod for_inputs(inputs, **settings)."
        )
    return build_seeded(config, spec if split else spec | {"root": str(path)}, key)


def _by_sample(output: Any, count: int) -> list[Any]:
    if isinstance(output, Mapping) and output:
        columns = {key: _by_sample(value, count) for key, value in output.items() if value is not None}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if isinstance(output, tuple) and output:
        return list(zip(*(_by_sample(part, count) for part in output), strict=True))
    is_array = isinstance(output, torch.Tensor | np.ndarray)
    if (len(output) if isinstance(output, list) or (is_array and output.ndim) else None) == count:
        return list(output)
    raise InputError(
        f"The model gave a {type(output).__name__}{f' of shape {list(output.shape)}' if is_array else ''} for {count} "
        "samples. Give it a method predict(batch) that returns a row or a list's item for each, "
        "or dicts or tuples of those."
    )
