"""Makes the micro-batches of a stream, or of one part of it, in the rank's own process or in a loader worker."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from zerotrain.data.fetcher import MicroBatch, collate, name_samples
from zerotrain.data.source import Split
from zerotrain.data.streaming.cursor import END, Cursor, Place
from zerotrain.data.streaming.streams import Stream
from zerotrain.errors import InputError
from zerotrain.runtime import seeds


class Step(NamedTuple):
    """`epoch` and `mark` are those of its first sample, and `place` is where the reader stands after its last."""

    micro_batches: list[MicroBatch]
    epoch: int
    mark: int
    place: Place


class CatchingUp(NamedTuple):
    """A sign of life. `again` says from where the reader starts anew, if it does."""

    again: str | None


class CaughtUp(NamedTuple):
    """Whether the samples that a resume has passed over are those that the run took last."""

    is_same: bool


class Loose(NamedTuple):
    """A sample that is in no batch yet, and the place after it."""

    sample: Any
    place: Place


class Request(NamedTuple):
    """The pass to read. If that is a new one, its first `lead` samples come loose."""

    epoch: int
    lead: int = 0


class Answer(NamedTuple):
    """A whole step of the pass `epoch`, or loose samples from its start or its end."""

    epoch: int
    step: Step | None
    loose: list[Loose]
    is_last: bool


@dataclass
class _Reading:
    """Its first items are any number of `CatchingUp` with `place`, and one `CaughtUp`."""

    stream: Stream
    key: str
    seed: int
    split: Split
    part: tuple[int, int] = (0, 1)
    place: Place = field(default_factory=Place)
    insists: bool = True
    _request: Any = None
    _items: Iterator[Any] | None = None

    def fetch(self, request: Any) -> Any:
        if self._items is None:
            forget_worker()
            self._items = self._run()
        self._request = request
        with seeds.state_kept(gpu=False):
            return next(self._items, None)

    def close(self) -> None:
        if self._items is not None:
            self._items.close()  # type: ignore[attr-defined]

    def name(self, _request: object = None) -> str:
        return name_samples(self.stream.dataset, self.key, None)

    def _run(self) -> Iterator[Any]:
        raise NotImplementedError

    def _catch_up(self, cursor: Cursor) -> Iterator[CatchingUp | CaughtUp]:
        news = cursor.catch_up(self.place, self.insists)
        try:
            while True:
                yield CatchingUp(next(news))
        except StopIteration as end:
            yield CaughtUp(end.value)


@dataclass
class Reader(_Reading):
    """Reads all of a stream, and keeps one rank's share. After catching up, it gives the steps, and then None.

    An `endless` one starts a new pass when one ends. Any other leaves the stream as it found it.
    """

    steps: int | None = None
    endless: bool = True
    joins: bool = True

    def _run(self) -> Iterator[Any]:
        cursor = Cursor(self.stream, self.key, self.seed, self.part)
        try:
            yield from self._catch_up(cursor)
            yield from itertools.islice(iter(lambda: self._step(cursor), None), self.steps)
        finally:
            if not self.endless:
                cursor.leave()

    def _step(self, cursor: Cursor) -> Step | None:
        runs = self.split.spans()
        first = None
        kept: list[list[tuple[int, Any]]] = [[] for _ in runs]
        for i in range(self.split.batch_size):
            sample = self._next(cursor)
            if sample is END:
                break
            first = first or (cursor.epoch, cursor.mark)
            for run, samples in zip(runs, kept, strict=True):
                if i in run:
                    samples.append((cursor.offset - 1, sample))
        if first is None:
            return None
        cursor.end_step()
        micro_batches = [collate(self.stream.dataset, self.key, samples, self.joins) for samples in kept if samples]
        return Step(micro_batches, *first, cursor.place)

    def _next(self, cursor: Cursor) -> Any:
        sample = cursor.read()
        if sample is END and self.endless and cursor.offset:
            cursor.begin_pass(cursor.epoch + 1)
            sample = cursor.read()
            if sample is END:
                raise has_run_out(self.name())
        return sample


class PartReader(_Reading):
    """Reads one part. After catching up, it answers each `Request`, and it begins a new pass only when asked to."""

    def _run(self) -> Iterator[Any]:
        cursor = Cursor(self.stream, self.key, self.seed, self.part)
        yield from self._catch_up(cursor)
        has_ended = False
        while True:
            epoch, lead = self._request
            self.stream.follow_changes(cursor.data)
            if epoch > cursor.epoch:
                if not has_ended:
                    # After a resume, the code at the end of its __iter__ has yet to run.
                    cursor.read()
                cursor.begin_pass(epoch)
                answer = self._read(cursor, lead)
            elif epoch < cursor.epoch or has_ended:
                yield Answer(epoch, None, [], is_last=True)
                continue
            else:
                answer = self._read(cursor, 0)
            has_ended = answer.is_last
            yield answer

    def _read(self, cursor: Cursor, lead: int) -> Answer:
        found: list[Loose] = []
        while len(found) < (lead or self.split.batch_size):
            sample = cursor.read()
            if sample is END:
                return Answer(cursor.epoch, None, found, is_last=True)
            found.append(Loose(sample, cursor.place))
        if lead:
            return Answer(cursor.epoch, None, found, is_last=False)
        cursor.end_step()
        step = Step(joined(self.stream, self.key, self.split, found), cursor.epoch, 0, cursor.place)
        return Answer(cursor.epoch, step, [], is_last=False)


def joined(stream: Stream, key: str, split: Split, found: list[Loose]) -> list[MicroBatch]:
    numbered = [(loose.place.offset - 1, loose.sample) for loose in found]
    return [collate(stream.dataset, key, numbered[run.start : run.stop]) for run in split.spans()]


def forget_worker() -> None:
    """Many streams split themselves among a loader's workers, and here a worker has its part already."""
    torch.utils.data._utils.worker._worker_info = None


def has_run_out(samples: str) -> InputError:
    return InputError(
        f"{samples} have run out, and a new pass over it yields none. Lower train.steps, or let its __iter__ "
        "start again. For a generator, give the function that makes it."
    )
