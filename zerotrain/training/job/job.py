"""A config made real: data, engine and schedule, and the one step that training, `verify` and `bench` all drive."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from torch import nn

from zerotrain.config.build import add_import_paths, build
from zerotrain.config.schema import Config
from zerotrain.config.tokenizer import with_models_tokenizer
from zerotrain.data.datasets import check_dataset, indexable, open_source
from zerotrain.data.fetcher import Draw, Fetcher, MicroBatch
from zerotrain.data.indexed.source import IndexedSource
from zerotrain.data.streaming.streams import Generated
from zerotrain.engine.backends import support
from zerotrain.engine.build import open_engine
from zerotrain.engine.engine import Engine
from zerotrain.engine.model.checks import size_lazy_layers
from zerotrain.engine.model.losses import Losses, Objective
from zerotrain.engine.weighting.shares import shares_of
from zerotrain.errors import InputError
from zerotrain.protocols import has
from zerotrain.protocols.step_result import StepResult
from zerotrain.runtime import seeds
from zerotrain.runtime.mesh import ranks
from zerotrain.training.job.progress import Progress
from zerotrain.training.job.schedules import Schedule
from zerotrain.utils import departures


@dataclass(frozen=True)
class Outcome:
    """One step. `result` is the same on all ranks; `losses` are this rank's, by micro-batch."""

    result: StepResult
    lr: float
    losses: list[Losses]


def build_seeded(config: Config, spec: Any, key: str) -> Any:
    """Build a model or a data set as one plain process with the run's seed would."""
    add_import_paths(config.import_paths)
    departures.accept(config.train.accept)
    seeds.seed_all(config.train.seed)
    return build(with_models_tokenizer(spec, config.model), key)


def build_dataset(config: Config, split: str, classes: Sequence[str] | None = None) -> Any:
    """`split` is "train", "val", or "val.NAME" for one of several."""
    spec = config.data.train if split == "train" else config.data.val_sets[split.partition(".")[2]]
    dataset = build_seeded(config, spec, f"data.{split}")
    if inspect.isgenerator(dataset) and isinstance(spec, dict):
        dataset = functools.partial(build, spec, f"data.{split}")
    return ready(dataset, f"data.{split}", classes)


def ready(dataset: Any, key: str, classes: Sequence[str] | None = None) -> Any:
    """The checked data set, with its labels in the order of the model's `classes`."""
    dataset = Generated(dataset) if isinstance(dataset, functools.partial) or inspect.isfunction(dataset) else dataset
    check_dataset(dataset, key)
    if classes and has(dataset, "use_classes"):
        dataset.use_classes(list(classes))
    return dataset


def classes_of(dataset: Any) -> list[str] | None:
    return list(map(str, dataset.class_names)) if has(dataset, "use_classes") else None


def build_model(config: Config, example: Callable[[], Any]) -> Any:
    """`example` gives a batch, if lazy layers need one."""
    model = build_seeded(config, config.model, "model")
    if isinstance(model, nn.Module):
        size_lazy_layers(model, example)
    return model


def build_engine(config: Config, blank: bool = False, dataset: Any = None) -> Engine:
    def example() -> Any:
        samples = build_dataset(config, "train") if dataset is None else dataset
        samples = indexable(samples, "data.train", config.train.seed, 2)
        # BatchNorm refuses a single sample.
        return Fetcher(samples, config.train.seed).fetch([Draw(0, 0), Draw(0, 1 % len(samples))]).batch

    model = functools.partial(build_model, config, example)
    engine = open_engine(model, config.engine, config.optimizer, blank, config.ema)
    engine.objective = Objective(config.train.loss)
    return engine


class Job:
    def __init__(self, config: Config, progress: Progress | None = None, classes: list[str] | None = None) -> None:
        """Given the `progress` of a checkpoint, the engine is left blank for that checkpoint's weights.

        `classes` are those of the weights to be fine-tuned. Their order holds if the data have the same ones.
        """
        self.config = config
        self.progress = progress or Progress()
        support.check(config.engine)
        self.batch_size = config.data.global_batch(ranks.size())
        self.dataset = build_dataset(config, "train", self.progress.classes)
        if classes and sorted(classes) == sorted(classes_of(self.dataset) or ()):
            self.dataset.use_classes(classes)
        self.progress.classes = classes_of(self.dataset)
        self.source = open_source(config, self.dataset, ranks.size(), ranks.rank())
        self.total_steps, self.steps_per_epoch = self._lengths()
        self.engine = build_engine(config, progress is not None, self.dataset)
        self.engine.notes += self.source.notes()
        try:
            self.schedule = self._build_schedule()
        except Exception:
            self.engine.close()
            raise

    @property
    def epoch(self) -> int:
        """The epoch in which the next step begins, from 0."""
        return self.source.epoch_at(self.progress.position)

    def tell_epoch(self, epoch: int) -> None:
        if has(self.engine.model, "set_epoch"):
            self.engine.model.set_epoch(epoch)  # type: ignore[operator]

    def batches(self) -> contextlib.AbstractContextManager[Iterator[list[MicroBatch]]]:
        """This rank's micro-batches for each remaining step."""
        return self.source.batches(self.progress.position, self.total_steps - self.progress.step)

    def step(self, micro_batches: Sequence[MicroBatch], after: Callable[[str], None] = lambda _phase: None) -> Outcome:
        """One optimizer step. `after` is told as each "forward", "backward" and "optimizer" phase ends."""
        engine = self.engine
        train = self.config.train
        progress = self.progress
        self.source.begin_step(progress.position)
        self.tell_epoch(self.epoch)
        shares = shares_of(engine.model, micro_batches, self.batch_size)
        for i, (micro_batch, share) in enumerate(zip(micro_batches, shares, strict=True)):
            seeds.seed_forward(train.seed, progress.step, ranks.rank(), i)
            engine.forward(micro_batch.batch, share)
            after("forward")
            engine.backward()
            after("backward")
        schedule = self.schedule
        updates = engine.updates
        lr = schedule.lr(updates)
        rates = schedule.rates(updates)
        momentum = schedule.momentum(updates)
        result = engine.step(rates, momentum=momentum, clip_norm=train.clip_norm, clip_value=train.clip_value)
        after("optimizer")
        progress.step += 1
        progress.position += self.batch_size
        progress.skips_in_a_row = 0 if result.applied else progress.skips_in_a_row + 1
        return Outcome(result, lr, engine.last_losses)

    def _lengths(self) -> tuple[int, Fraction]:
        """The steps of the run, and of an epoch. Where a sampler's epochs differ, that is their mean."""
        source = self.source
        progress = self.progress
        train = self.config.train
        if not isinstance(source, IndexedSource):
            return train.steps or 0, Fraction(train.steps or 0)
        progress.fit_to(source.length)
        steps = train.steps or progress.step + source.steps_for(train.epochs or 0, progress.position)
        source.end_at(progress.position + (steps - progress.step) * self.batch_size)
        epochs = train.epochs or 1
        return steps, Fraction(source.epochs.start(epochs), epochs * self.batch_size)

    def _build_schedule(self) -> Schedule:
        config = self.config
        engine = self.engine
        steps_per_epoch = self.steps_per_epoch
        schedule = Schedule(
            config.schedule, engine.lr, self.total_steps, steps_per_epoch, list(engine.rates), config.checkpoint.best
        )
        if schedule.follows_a_score and not (config.evaluation.every_steps or config.evaluation.every_epochs):
            raise InputError(
                f'schedule.type="{config.schedule.type}" follows a score, so it needs data.val, '
                "and evaluation.every_steps or evaluation.every_epochs."
            )
        return schedule
