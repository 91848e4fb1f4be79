"""Goes through one part of a stream sample by sample, and finds the same place again after a resume.

A stream's own state is not taken on trust: it may leave out a buffer, or lag behind. So a place has a state from a
little earlier, and a digest of the samples since. A resume reads those again, and sees whether they are the same.
"""

import collections
import copy
import dataclasses
import numbers
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from zerotrain.data import generators, introspection
from zerotrain.data.fetcher import note_origin
from zerotrain.data.generators import OwnGenerators
from zerotrain.data.streaming.streams import StreamAdapter
from zerotrain.inputs.opened import opened_files
from zerotrain.runtime import seeds
from zerotrain.tensors.raw_bytes import bytes_of

END = object()

# A state counts as proven if it gives this many samples again.
_PROOF_SAMPLES = 16
_SIGN_OF_LIFE_SECONDS = 0.5
_DIGEST_BASE = 1_000_003
_DIGEST_MODULUS = 2**61 - 1


@dataclass(frozen=True)
class Place:
    """A part stands `offset` samples into its pass `epoch`, and has served `steps` steps.

    `digest` is that of the samples from `since` on, and `state` is the stream's just before them. With no state, the
    pass is read from its start. With no digest, there is nothing to check.
    """

    epoch: int = 0
    offset: int = 0
    steps: int = 0
    state: Any = None
    since: int = 0
    digest: int | None = None

    @classmethod
    def stored(cls, values: dict[str, Any]) -> "Place":
        if "digest" in values:
            return cls(**values)
        # Earlier versions kept the latest state, and the fingerprint of the last sample.
        place = cls(values["epoch"], values["offset"], values["steps"])
        if values["state"] is not None and not values.get("lags"):
            return dataclasses.replace(place, state=values["state"], since=place.offset)
        digest = None if values["mark"] == _BLANK else values["mark"]
        return dataclasses.replace(place, since=max(place.offset - 1, 0), digest=digest)


@dataclass
class _Bookmark:
    """The stream's state at the offset `since`, and the digest of the samples from there on."""

    state: Any
    since: int
    digest: int = 0


class Cursor:
    """`part` is the index and the count of parts. `last_fingerprint` is that of the last sample."""

    def __init__(self, stream: StreamAdapter, key: str, seed: int, part: tuple[int, int]) -> None:
        self.stream = stream
        self.key = key
        self.seed = seed
        self.index = part[0]
        self.epoch = 0
        self.offset = 0
        self.steps = 0
        self.last_fingerprint = 0
        seeds.seed_host(seeds.derive("stream", seed))
        self.data = stream.part(*part)
        self._first_state = self._state()
        self._first_generators = OwnGenerators(self.data)
        self._samples: Iterator[Any] = iter(())
        # The first is the one that a place has. The second takes over once it is old enough.
        self._bookmarks = [_Bookmark(None, 0)]
        self._last_state: Any = None
        self._is_first_read = True
        self._drew_at_open = False
        self._lags = False
        self._only_counts = False

    @property
    def place(self) -> Place:
        bookmark = self._bookmarks[0]
        return Place(self.epoch, self.offset, self.steps, bookmark.state, bookmark.since, bookmark.digest)

    def read(self) -> Any:
        """The next sample of this pass, or END."""
        sample = self._read()
        if sample is END and self.offset == 0 and self.epoch > 0 and self.stream.keeps_place:
            # It may have stayed at the end of the last pass.
            self._open(self._first_state)
            sample = self._read()
        return sample

    def begin_pass(self, epoch: int) -> None:
        self.epoch = epoch
        self.offset = 0
        self._open(None)

    def end_step(self) -> None:
        self.steps += 1
        if not self.stream.keeps_place:
            return
        if self._only_counts:
            state = self._state()
            self._only_counts = _has_counted(self._last_state, state, self.offset - self._bookmarks[0].since)
            if self._only_counts:
                self._last_state = state
                self._bookmarks = [_Bookmark(state, self.offset)]
                return
        if self.offset - self._bookmarks[-1].since >= _PROOF_SAMPLES:
            del self._bookmarks[:-1]
        if len(self._bookmarks) == 1 and not self._lags:
            self._bookmarks.append(_Bookmark(self._state(), self.offset))

    def leave(self) -> None:
        """Put the stream back as it was found."""
        self._first_generators.restore()
        if self.stream.keeps_place:
            self.data.load_state_dict(copy.deepcopy(self._first_state))

    def catch_up(self, place: Place, retries: bool) -> Generator[str | None, None, bool]:
        """Go to `place`, and return whether the samples were those of the run. It yields signs of life, and news.

        If it `retries`, it starts further back each time that they were not.
        """
        self.steps = place.steps
        fields = _copied(getattr(self.data, "__dict__", {})) if retries and place.offset else {}
        is_same = yield from self._read_up_to(place, place.epoch)
        if is_same or not retries:
            return is_same
        first_passes = []
        if place.state is not None:
            first_passes.append(place.epoch)
        if place.epoch > 0:
            first_passes.append(0)
        for epoch in first_passes:
            yield f"from the start of pass {epoch}"
            getattr(self.data, "__dict__", {}).update(_copied(fields))
            self.leave()
            is_same = yield from self._read_up_to(dataclasses.replace(place, state=None), epoch)
            if is_same:
                return True
        return False

    def _read_up_to(self, place: Place, first_pass: int) -> Generator[None, None, bool]:
        for epoch in range(first_pass, place.epoch):
            self.begin_pass(epoch)
            yield from self._pass_over(None)
        self.epoch = place.epoch
        self.offset = 0 if place.state is None else place.since
        self._open(place.state)
        yield from self._pass_over(place.since)
        proof = _Bookmark(None, self.offset)
        yield from self._pass_over(place.offset, proof)
        if place.digest is None:
            return True
        return self.offset == place.offset and proof.digest == place.digest

    def _pass_over(self, stop: int | None, proof: _Bookmark | None = None) -> Iterator[None]:
        alive_at = time.monotonic()
        while (stop is None or self.offset < stop) and self.read() is not END:
            if proof:
                proof.digest = _extended(proof.digest, self.last_fingerprint)
            if time.monotonic() - alive_at > _SIGN_OF_LIFE_SECONDS:
                yield None
                alive_at = time.monotonic()

    def _open(self, state: Any) -> None:
        self._seed()
        self.stream.set_epoch(self.data, self.epoch)
        if state is not None:
            self.data.load_state_dict(copy.deepcopy(state))
        self._last_state = self._state()
        if state is None and self.epoch > 0 and self.stream.state_spans_passes:
            state = self._last_state
        self._bookmarks = [_Bookmark(state, self.offset)]
        self._is_first_read = True
        self._lags = False
        self._only_counts = False
        before = _global_fingerprints()
        self._samples = iter(self.data)
        self._drew_at_open = _global_fingerprints() != before

    def _read(self) -> Any:
        self._seed()
        before = _global_fingerprints() if self._is_first_read else None
        with opened_files() as files:
            try:
                sample = next(self._samples, END)
            except Exception as error:
                note_origin(error, self.stream.dataset, self.key, self.offset, files)
                raise
        if sample is END:
            return END
        if self._is_first_read and self.stream.keeps_place:
            self._classify_state(has_drawn=self._drew_at_open or _global_fingerprints() != before)
        elif self._lags:
            self._follow_lagging_state()
        self._is_first_read = False
        self.offset += 1
        self.last_fingerprint = fingerprint(sample)
        for bookmark in self._bookmarks:
            bookmark.digest = _extended(bookmark.digest, self.last_fingerprint)
        return sample

    def _classify_state(self, has_drawn: bool) -> None:
        """A state that just counts the samples of an order with nothing random in it needs no proof."""
        state = self._state()
        self._lags = fingerprint(state) == fingerprint(self._last_state)
        if _has_counted(self._last_state, state, 1) and not has_drawn:
            self._only_counts = not introspection.find([self.data, self._samples], generators.is_generator)

    def _follow_lagging_state(self) -> None:
        """Such a state moves on only when the next sample is asked for, so it leads to that sample."""
        state = self._state()
        if fingerprint(state) != fingerprint(self._last_state):
            self._last_state = state
            if len(self._bookmarks) == 1:
                self._bookmarks.append(_Bookmark(state, self.offset))

    def _seed(self) -> None:
        # A pass begins alike in all parts, so that they agree on a shuffled list of files.
        own = (self.index, self.offset) if self.offset else ()
        seeds.seed_host(seeds.derive("stream", self.seed, self.epoch, *own))

    def _state(self) -> Any:
        return copy.deepcopy(self.data.state_dict()) if self.stream.keeps_place else None


def fingerprint(sample: Any) -> int:
    """A number that is the same for equal samples in any process."""
    hashed = _hashed(sample)
    if hashed == _BLANK:
        # It is of no type that is hashed, so its attributes stand for it.
        return _hashed(getattr(sample, "__dict__", None))
    return hashed


def _hashed(sample: Any) -> int:
    digest = xxhash.xxh32()

    def add(value: Any) -> None:
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            digest.update(bytes_of(value))
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            digest.update(value.tobytes())
        elif isinstance(value, bytes):
            digest.update(value)
        elif isinstance(value, str | int | float):
            digest.update(ascii(value).encode())
        elif isinstance(value, Mapping):
            for item in value.values():
                add(item)
        elif isinstance(value, list | tuple):
            for item in value:
                add(item)
        elif dataclasses.is_dataclass(value):
            add([getattr(value, field.name) for field in dataclasses.fields(value)])

    add(sample)
    return digest.intdigest()


_BLANK = _hashed(None)


def _extended(digest: int, of_sample: int) -> int:
    return (digest * _DIGEST_BASE + of_sample) % _DIGEST_MODULUS


def _global_fingerprints() -> list[int]:
    return [generators.fingerprint(generator) for generator in generators.GLOBAL]


def _has_counted(before: Any, after: Any, samples: int) -> bool:
    """Whether all that differs between two states is numbers that have grown by `samples`."""
    if not isinstance(before, dict) or not isinstance(after, dict) or before.keys() != after.keys():
        return False
    changed = [(before[key], after[key]) for key in before if fingerprint(before[key]) != fingerprint(after[key])]
    are_whole = all(isinstance(number, numbers.Integral) for pair in changed for number in pair)
    return are_whole and {new - old for old, new in changed} == {samples}


def _copied(fields: dict[str, Any]) -> dict[str, Any]:
    """A stream's attributes, safe from what an abandoned pass leaves in its buffers."""
    buffers = (list, dict, set, collections.deque)
    return {name: copy.copy(value) if type(value) in buffers else value for name, value in fields.items()}
