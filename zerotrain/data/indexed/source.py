"""Training on a map-style data set."""

import contextlib
import copy
import functools
import inspect
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import xxhash
from torch.utils.data import ConcatDataset

from zerotrain import protocols
from zerotrain.config.build import build, locate
from zerotrain.config.schema.data import DataConfig
from zerotrain.data import introspection
from zerotrain.data.changes import ChangeDetector
from zerotrain.data.fetcher import Draw, Fetcher, MicroBatch, collate
from zerotrain.data.generators import OwnGenerators
from zerotrain.data.indexed.epochs import Epochs, IteratedEpochs, SampledEpochs
from zerotrain.data.loader import load
from zerotrain.data.source import Source, Split
from zerotrain.errors import InputError
from zerotrain.runtime import seeds
from zerotrain.runtime.mesh import ranks
from zerotrain.utils.phrases import many


class IndexedSource(Source):
    """A step takes the next samples of the epochs' orders. All ranks make one together.

    `epochs` is the run's length, if that is given in epochs. A run that `has_hooks` may change its data set.
    """

    length: int

    def __init__(
        self, config: DataConfig, dataset: Any, split: Split, *, seed: int, epochs: int | None, has_hooks: bool
    ) -> None:
        self.config = config
        self.dataset = dataset
        self.split = split
        self._seed = seed
        self._run_epochs = epochs
        self._has_hooks = has_hooks
        self._followers = epoch_followers(dataset)
        # If the data set changes, nothing of an epoch is drawn or read before the epoch has been entered.
        self._is_changing = bool(self._followers)
        self._entered = 0
        # Nothing of such a run is laid out by the lengths of epochs that are yet to come.
        off = config.augmentations_off
        self._is_open_ended = not epochs and not (off and off.last_epochs)
        self._set_epoch(0)
        self._samples = len(dataset)
        self._concatenated = introspection.find(dataset, lambda value: isinstance(value, ConcatDataset), _may_wrap)
        lengths = set(ranks.all_gather_object(len(dataset)))
        if len(lengths) > 1:
            raise InputError(f"data.train differs between ranks, which count {sorted(lengths)} samples.")
        self.epochs = Epochs(len(dataset), seed, config.shuffle) if config.sampler is None else self._sampled()
        self.length = self.epochs.length
        self.fetcher = Fetcher(dataset, seed, off.names if off else (), skip=config.on_error == "skip")

    def end_at(self, position: int) -> None:
        """Say where the run ends, and so which epochs are its last."""
        off = self.config.augmentations_off
        if not off:
            return
        epochs = self._run_epochs or self.epoch_at(position - 1) + 1
        if off.last_epochs:
            self.fetcher.off_from = epochs - off.last_epochs
        else:
            self.fetcher.off_from = off.from_epoch or 0

    def steps_for(self, epochs: int, position: int = 0) -> int:
        """Steps from `position` until `epochs` epochs are covered."""
        samples = self.epochs.start(epochs) - position
        return max(0, -(-samples // self.split.batch_size))

    def draws(self, position: int) -> list[list[Draw]]:
        return [list(map(self.epochs.draw, span)) for span in self.split.spans(position)]

    def batches(self, position: int, steps: int) -> contextlib.AbstractContextManager[Iterator[list[MicroBatch]]]:
        if self._followers:
            # Only then is it known in which epoch a resumed run stands.
            self._enter(position - 1)
        return contextlib.closing(self._steps(position, position + steps * self.split.batch_size))

    def epoch_at(self, position: int) -> int:
        return self.epochs.at(position)

    def name(self, position: int) -> str:
        if self._is_changing and position + self.split.batch_size > self.epochs.start(self._entered + 1):
            return self.fetcher.name([])
        return self.fetcher.name([draw for part in self.draws(position) for draw in part])

    def describe(self) -> str:
        drawn = f", {self.length:,} draws in an epoch" if isinstance(self.epochs, SampledEpochs) else ""
        return many(len(self.dataset), "sample") + drawn

    def notes(self) -> list[str]:
        if not OwnGenerators(self.dataset):
            return []
        return [
            "data.train has a random generator of its own, which is seeded anew for each sample. So its draws are the "
            "same on any ranks and workers, and are other numbers than one unbroken sequence would give."
        ]

    def _steps(self, position: int, end: int) -> Generator[list[MicroBatch], None, None]:
        size = self.split.batch_size
        while position < end:
            stop = end
            if self._is_changing:
                self._enter(position)
                stop = min(end, self.epochs.start(self._entered + 1) - size + 1)
            if position < stop:
                position = yield from self._steps_while_unchanged(range(position, stop, size))
            else:
                yield self._step_across_epochs(position)
                position += size

    def _steps_while_unchanged(self, starts: range) -> Generator[list[MicroBatch], None, int]:
        """One set of workers reads them, from copies of the data set as it is now. Return where they end."""
        workers = self.config.workers
        self._check_length()
        detector = None
        if workers or (self._has_hooks and isinstance(self.epochs, SampledEpochs) and not self._is_changing):
            detector = ChangeDetector(self.dataset, thorough=self._has_hooks and workers > 0)
        requests = (draws for start in starts for draws in self.draws(start))
        with load(self.fetcher, requests, workers) as loaded:
            for start in starts:
                self._check_length()
                if detector and self._has_changed_before(start, starts, detector):
                    self._entered = self.epoch_at(start - 1)
                    self._is_changing = True
                    return start
                yield list(itertools.islice(loaded, self.split.accumulate))
        return starts[-1] + starts.step

    def _has_changed_before(self, start: int, starts: range, detector: ChangeDetector) -> bool:
        if start == starts[0]:
            return False
        return detector.has_changed(now=start == starts[-1] or self._is_at_edge(start))

    def _step_across_epochs(self, position: int) -> list[MicroBatch]:
        """Each epoch's samples are read while the data set is in that epoch, and are then joined."""
        spans = self.split.spans(position)
        pieces: list[list[MicroBatch]] = [[] for _ in spans]
        fetcher = copy.copy(self.fetcher)
        fetcher.collates = False
        end = position + self.split.batch_size
        while position < end:
            self._enter(position)
            stop = min(end, self.epochs.start(self._entered + 1))
            requests = {}
            for i, span in enumerate(spans):
                in_epoch = range(max(span.start, position), min(span.stop, stop))
                if in_epoch:
                    requests[i] = list(map(self.epochs.draw, in_epoch))
            with load(fetcher, requests.values(), min(self.config.workers, len(requests))) as loaded:
                for i, piece in zip(requests, loaded, strict=True):
                    pieces[i].append(piece)
            position = stop
        return [self._join(parts, span) for parts, span in zip(pieces, spans, strict=True)]

    def _join(self, pieces: list[MicroBatch], span: range) -> MicroBatch:
        found = [pair for piece in pieces for pair in zip(piece.samples, piece.batch, strict=True)]
        replaced = tuple(sample for piece in pieces for sample in piece.replaced)
        key = ("collate", self._seed, span.start)
        with seeds.state_kept(gpu=False), OwnGenerators(self.dataset).seeded(*key):
            seeds.seed_host(seeds.derive(*key))
            return collate(self.dataset, "data.train", found)._replace(replaced=replaced)

    def _is_at_edge(self, position: int) -> bool:
        """Whether this step is an epoch's last or first, between which a hook most likely changes the data."""
        size = self.split.batch_size
        return position + size >= self.epochs.start(self.epoch_at(position - size) + 1)

    def _enter(self, position: int) -> None:
        """A resume goes through the earlier epochs too, since a `set_epoch` may build on what the last one did."""
        self._check_length()
        while self.epochs.start(self._entered + 1) <= position:
            self._entered += 1
            self._set_epoch(self._entered)
            if self._is_open_ended and len(self.dataset):
                self._samples = len(self.dataset)
            self._check_length()
            planned = None if self._is_open_ended else self.epochs.start(self._entered + 1)
            self.epochs.revise(self._entered, self._samples)
            end = self.epochs.start(self._entered + 1)
            if planned is not None and planned != end:
                raise InputError(
                    f"data.sampler gives another number of indices for epoch {self._entered} than when the run was "
                    "planned, since data.train has changed. Let their number follow from its argument `epoch` alone, "
                    "or give the run's length as train.steps."
                )

    def _set_epoch(self, epoch: int) -> None:
        with seeds.state_kept(gpu=False):
            seeds.seed_host(seeds.derive("set_epoch", self._seed, epoch))
            for follower in self._followers:
                follower.set_epoch(epoch)

    def _check_length(self) -> None:
        lengths = [(self._samples, len(self.dataset))]
        # A ConcatDataset keeps the lengths that its members had at first.
        lengths += [(len(joined), sum(map(len, joined.datasets))) for joined in self._concatenated]
        for before, now in lengths:
            if now != before:
                raise InputError(
                    f"The length of data.train ({type(self.dataset).__name__}) has changed from {before:,} to {now:,}. "
                    "That is followed only if its own set_epoch(epoch) does it, in a run of train.steps. Otherwise let "
                    "it hold all its samples, and choose each epoch's with data.sampler, whose epochs may differ in "
                    "length."
                )

    def _sampled(self) -> SampledEpochs:
        sampler = _build_sampler(self.config.sampler, self.split.batch_size)
        seed = self._seed
        protocols.refuse_near_misses(sampler, protocols.Sampler, "data.sampler")
        if isinstance(sampler, Iterable):
            epochs: SampledEpochs = IteratedEpochs(sampler, self.dataset, seed, self.split.batch_size)
        elif callable(sampler) and _takes(sampler, self.dataset, 0, 0):
            epochs = SampledEpochs(sampler, self.dataset, seed)
        else:
            raise InputError("data.sampler must be a torch Sampler, or be called as sampler(dataset, epoch, seed).")
        epochs.check_repeatable()
        checksum = xxhash.xxh3_64_intdigest(epochs.order(0).tobytes())
        if len(set(ranks.all_gather_object(checksum))) > 1:
            raise InputError(
                "data.sampler gives the ranks different orders. It must give all of an epoch's indices on each, "
                "from the same seed, and zerotrain deals them out."
            )
        return epochs


def epoch_followers(dataset: Any) -> list[Any]:
    """The data set if it has `set_epoch`, and otherwise those with one that it wraps, as Subset does."""
    return introspection.find(
        dataset, lambda value: _is_dataset(value) and protocols.has(value, "set_epoch"), _may_wrap
    )


def _is_dataset(value: Any) -> bool:
    is_indexed = hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__")
    return is_indexed and not _is_container(value)


def _is_container(value: Any) -> bool:
    # A dict of settings that answers for its keys as attributes must not be asked for a method.
    return type(value) in (list, tuple) or (isinstance(value, dict) and not hasattr(type(value), "set_epoch"))


def _may_wrap(value: Any) -> bool:
    return _is_dataset(value) or _is_container(value)


def _build_sampler(spec: Any, batch_size: int) -> Any:
    if not isinstance(spec, dict):
        return spec
    factory = locate(spec["type"], "data.sampler")
    arguments = {key: value for key, value in spec.items() if key != "type"}
    if "batch_size" in inspect.signature(factory).parameters:
        arguments.setdefault("batch_size", batch_size)
    if inspect.isfunction(factory) and not _takes(factory, **arguments) and _takes(factory, None, 0, 0, **arguments):
        # The function is the sampler itself.
        return functools.partial(factory, **arguments)
    return build(spec | arguments, "data.sampler")


def _takes(function: Any, /, *arguments: Any, **named: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **named)
    except TypeError:
        return False
    return True
