"""A config made real: data, engine and schedule, and the one step that training, `verify` and `bench` all drive."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from torch import nn

from zerotrain.config.building import add_import_paths, build
from zerotrain.config.schema import Config
from zerotrain.data.fetcher import Fetcher, MicroBatch, check_dataset
from zerotrain.data.loader import load
from zerotrain.data.stream import Draw, SampleStream
from zerotrain.engines import support
from zerotrain.engines.arrival import size_lazy_layers
from zerotrain.engines.engine import Engine
from zerotrain.engines.losses import Losses, Objective
from zerotrain.engines.step_result import StepResult
from zerotrain.engines.wrapping import open_engine
from zerotrain.errors import InputError
from zerotrain.protocols import has
from zerotrain.runtime import ranks, seeds
from zerotrain.training.schedules import Schedule
from zerotrain.training.weighting import shares_of


@dataclass
class Progress:
    """How far a run has come. Steps include skipped ones, and `position` counts samples."""

    step: int = 0
    position: int = 0
    skips_in_a_row: int = 0
    evaluated_at: int | None = None
    best_step: int | None = None
    best_value: float | None = None
    # The size of data.train.
    samples: int | None = None
    # A hook has asked for the end, and the run has not got there yet.
    ending: bool = False
    # Replaced samples: in all, and in the last epoch that had one.
    bad_samples: int = 0
    bad_epoch: int = 0
    bad_in_epoch: int = 0

    def fit_to(self, samples: int) -> None:
        """On a data set of another size, go on in the same epoch."""
        epoch, offset = divmod(self.position, self.samples or samples)
        self.position, self.samples = epoch * samples + min(offset, samples), samples


@dataclass(frozen=True)
class Outcome:
    """One step. `result` is the same on all ranks; `losses` and `shares` are this rank's, by micro-batch."""

    result: StepResult
    lr: float
    losses: list[Losses]
    shares: list[float]


def build_seeded(config: Config, spec: Any, key: str) -> Any:
    """Build a model or a data set as one plain process with the run's seed would."""
    add_import_paths(config.import_paths)
    seeds.seed_all(config.train.seed)
    return build(spec, key)


def build_dataset(config: Config, split: str) -> Any:
    dataset = build_seeded(config, getattr(config.data, split), f"data.{split}")
    check_dataset(dataset, f"data.{split}")
    return dataset


def build_model(config: Config, example: Callable[[], Any]) -> Any:
    """`example` gives a batch, if lazy layers need one."""
    model = build_seeded(config, config.model, "model")
    if isinstance(model, nn.Module):
        size_lazy_layers(model, example)
    return model


def build_engine(config: Config, blank: bool = False, dataset: Any = None) -> Engine:
    def example() -> Any:
        samples = build_dataset(config, "train") if dataset is None else dataset
        # BatchNorm refuses a single sample.
        return Fetcher(samples, config.train.seed).fetch([Draw(0, 0), Draw(0, 1 % len(samples))]).batch

    model = functools.partial(build_model, config, example)
    engine = open_engine(model, config.engine, config.optimizer, blank, config.ema)
    engine.objective = Objective(config.train.loss)
    if (remark := getattr(engine.model, "depends_on_split", None)) and ranks.size() * config.engine.accumulate > 1:
        engine.notes.append(str(remark))
    return engine


def training_fetcher(config: Config, dataset: Any, end: int) -> Fetcher:
    """`end` is the position at which a run that is measured in steps ends."""
    off, skip = config.data.augmentations_off, config.data.on_error == "skip"
    if off is None:
        return Fetcher(dataset, config.train.seed, skip=skip)
    epochs = config.train.epochs or -(-end // len(dataset))
    return Fetcher(dataset, config.train.seed, off.names, epochs - off.last_epochs, skip=skip)


class Job:
    def __init__(self, config: Config, progress: Progress | None = None) -> None:
        """Given the `progress` of a checkpoint, the engine is left blank for that checkpoint's weights."""
        self.config, self.progress = config, progress or Progress()
        support.check(config.engine)
        batch_size = config.data.global_batch(ranks.size())
        self.dataset = build_dataset(config, "train")
        if len(lengths := set(ranks.all_gather_object(len(self.dataset)))) > 1:
            raise InputError(f"data.train differs between ranks, which count {sorted(lengths)} samples.")
        self.stream = SampleStream(
            len(self.dataset),
            batch_size,
            config.train.seed,
            config.data.shuffle,
            ranks.size(),
            config.engine.accumulate,
        )
        self.progress.fit_to(len(self.dataset))
        step, position = self.progress.step, self.progress.position
        self.total_steps = config.train.steps or step + self.stream.steps_for(config.train.epochs or 0, position)
        self.fetcher = training_fetcher(config, self.dataset, position + (self.total_steps - step) * batch_size)
        self.engine = build_engine(config, progress is not None, self.dataset)
        try:
            self.schedule = self._build_schedule(Fraction(len(self.dataset), batch_size))
        except Exception:
            self.engine.close()
            raise

    @property
    def epoch(self) -> int:
        """The epoch in which the next step begins, from 0."""
        return self.progress.position // self.stream.length

    def tell_epoch(self, epoch: int) -> None:
        if has(self.engine.model, "set_epoch"):
            self.engine.model.set_epoch(epoch)  # type: ignore[operator]

    @contextlib.contextmanager
    def batches(self) -> Iterator[Iterator[list[MicroBatch]]]:
        """This rank's micro-batches for each remaining step."""
        steps = self.total_steps - self.progress.step
        requests = self.stream.follow(self.progress.position, steps, ranks.rank())
        with load(self.fetcher, requests, self.config.data.workers) as loaded:
            yield (list(itertools.islice(loaded, self.stream.accumulate)) for _ in range(steps))

    def step(self, micro_batches: Sequence[MicroBatch], after: Callable[[str], None] = lambda _phase: None) -> Outcome:
        """One optimizer step. `after` is told as each "forward", "backward" and "optimizer" phase ends."""
        engine, train, progress = self.engine, self.config.train, self.progress
        self.tell_epoch(self.epoch)
        shares = shares_of(engine.model, micro_batches, self.stream.batch_size)
        for i, (micro_batch, share) in enumerate(zip(micro_batches, shares, strict=True)):
            seeds.seed_forward(train.seed, progress.step, ranks.rank(), i)
            engine.forward(micro_batch.batch, share.part, scales=share.scales)
            after("forward")
            engine.backward()
            after("backward")
        schedule, updates = self.schedule, engine.updates
        lr, rates, momentum = schedule.lr(updates), schedule.rates(updates), schedule.momentum(updates)
        result = engine.step(rates, momentum=momentum, clip_norm=train.clip_norm, clip_value=train.clip_value)
        after("optimizer")
        progress.step += 1
        progress.position += self.stream.batch_size
        progress.skips_in_a_row = 0 if result.applied else progress.skips_in_a_row + 1
        return Outcome(result, lr, engine.last_losses, [share.part for share in shares])

    def _build_schedule(self, steps_per_epoch: Fraction) -> Schedule:
        config, engine = self.config, self.engine
        schedule = Schedule(
            config.schedule, engine.lr, self.total_steps, steps_per_epoch, list(engine.rates), config.checkpoint.best
        )
        if schedule.follows_a_score and not (config.evaluation.every_steps or config.evaluation.every_epochs):
            raise InputError(
                f'schedule.type="{config.schedule.type}" follows a score, so it needs data.val, '
                "and evaluation.every_steps or evaluation.every_epochs."
            )
        return schedule
