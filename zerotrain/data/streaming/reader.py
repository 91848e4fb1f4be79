"""Makes the micro-batches of a stream, or of one part of it, in the rank's own process or in a loader worker."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zerotrain import torch_internals
from zerotrain.data.fetcher import MicroBatch, collate, name_samples
from zerotrain.data.source import Split
from zerotrain.data.streaming.cursor import END, Cursor, Place
from zerotrain.data.streaming.streams import StreamAdapter
from zerotrain.errors import InputError
from zerotrain.runtime import seeds


class Step(NamedTuple):
    """`epoch` and `fingerprint` are its first sample's, and `place` is where the reader stands after its last."""

    micro_batches: list[MicroBatch]
    epoch: int
    fingerprint: int
    place: Place


class CatchingUp(NamedTuple):
    """A sign of life. `again` says from where the reader starts anew, if it does."""

    again: str | None


class CaughtUp(NamedTuple):
    """Whether the samples that a resume has passed over are those that the run took last."""

    is_same: bool


class Unbatched(NamedTuple):
    """A sample that is in no batch yet, and the place after it."""

    sample: Any
    place: Place


class Request(NamedTuple):
    """The pass to read. If that is a new one, its first `lead` samples come unbatched."""

    epoch: int
    lead: int = 0


class Answer(NamedTuple):
    """A whole step of the pass `epoch`, or unbatched samples from its start or its end."""

    epoch: int
    step: Step | None
    unbatched: list[Unbatched]
    is_last: bool


@dataclass
class _BaseReader:
    """Its first items are any number of `CatchingUp` with `place`, and one `CaughtUp`."""

    stream: StreamAdapter
    key: str
    seed: int
    split: Split
    part: tuple[int, int] = (0, 1)
    place: Place = field(default_factory=Place)
    retries: bool = True
    _request: Any = None
    _items: Iterator[Any] | None = None

    def fetch(self, request: Any) -> Any:
        if self._items is None:
            # Many streams split themselves among a loader's workers, and here a worker has its part already.
            torch_internals.forget_worker_info()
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
        news = cursor.catch_up(self.place, self.retries)
        try:
            while True:
                yield CatchingUp(next(news))
        except StopIteration as end:
            yield CaughtUp(end.value)


@dataclass
class Reader(_BaseReader):
    """Reads all of a stream, and keeps one rank's share. After catching up, it gives the steps, and then None.

    An `endless` one starts a new pass when one ends. Any other leaves the stream as it found it.
    """

    steps: int | None = None
    endless: bool = True
    collates: bool = True

    def _run(self) -> Iterator[Any]:
        cursor = Cursor(self.stream, self.key, self.seed, self.part)
        try:
            yield from self._catch_up(cursor)
            steps = iter(lambda: self._step(cursor), None)
            yield from itertools.islice(steps, self.steps)
        finally:
            if not self.endless:
                cursor.leave()

    def _step(self, cursor: Cursor) -> Step | None:
        spans = self.split.spans()
        first = None
        kept: list[list[tuple[int, Any]]] = [[] for _ in spans]
        for i in range(self.split.batch_size):
            sample = self._next(cursor)
            if sample is END:
                break
            if first is None:
                first = (cursor.epoch, cursor.last_fingerprint)
            for span, samples in zip(spans, kept, strict=True):
                if i in span:
                    samples.append((cursor.offset - 1, sample))
        if first is None:
            return None
        cursor.end_step()
        micro_batches = [collate(self.stream.dataset, self.key, samples, self.collates) for samples in kept if samples]
        epoch, fingerprint = first
        return Step(micro_batches, epoch, fingerprint, cursor.place)

    def _next(self, cursor: Cursor) -> Any:
        sample = cursor.read()
        if sample is END and self.endless and cursor.offset:
            cursor.begin_pass(cursor.epoch + 1)
            sample = cursor.read()
            if sample is END:
                raise has_run_out(self.name())
        return sample


class PartReader(_BaseReader):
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
        found: list[Unbatched] = []
        wanted = lead or self.split.batch_size
        while len(found) < wanted:
            sample = cursor.read()
            if sample is END:
                return Answer(cursor.epoch, None, found, is_last=True)
            found.append(Unbatched(sample, cursor.place))
        if lead:
            return Answer(cursor.epoch, None, found, is_last=False)
        cursor.end_step()
        step = Step(collate_step(self.stream, self.key, self.split, found), cursor.epoch, 0, cursor.place)
        return Answer(cursor.epoch, step, [], is_last=False)


def collate_step(stream: StreamAdapter, key: str, split: Split, found: list[Unbatched]) -> list[MicroBatch]:
    numbered = [(unbatched.place.offset - 1, unbatched.sample) for unbatched in found]
    return [collate(stream.dataset, key, numbered[span.start : span.stop]) for span in split.spans()]


def has_run_out(samples: str) -> InputError:
    return InputError(
        f"{samples} have run out, and a new pass over it yields none. Lower train.steps, or let its __iter__ "
        "start again. For a generator, give the function that makes it."
    )
