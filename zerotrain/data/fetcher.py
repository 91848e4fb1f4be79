"""Reads the samples of one micro-batch, and names or replaces those that cannot be read."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from zerotrain.data.generators import OwnGenerators
from zerotrain.data.padding import collate_with_padding
from zerotrain.errors import InputError
from zerotrain.inputs.opened import opened_files
from zerotrain.runtime import seeds
from zerotrain.runtime.mesh import ranks
from zerotrain.utils.spelling import suggestion

# The replacements that are tried for one sample. If all fail, the data set as a whole is at fault.
_REPLACEMENTS = 20


class Draw(NamedTuple):
    """One use of one sample. `repeat` counts its earlier uses in the same epoch."""

    epoch: int
    sample: int
    repeat: int = 0

    @property
    def key(self) -> tuple[int, ...]:
        """What its augmentation depends on, beside the seed."""
        return self if self.repeat else self[:2]


class Replaced(NamedTuple):
    """A sample that could not be read. `report` says why, and which took its place."""

    epoch: int
    report: str


class MicroBatch(NamedTuple):
    """`samples` are the ones in `batch`, so a replaced sample is not among them."""

    batch: Any
    samples: list[int]
    replaced: tuple[Replaced, ...] = ()


def name_samples(dataset: Any, key: str, indices: list[int] | None) -> str:
    if not indices:
        samples = "samples"
    elif len(indices) == 1:
        samples = f"sample {indices[0]}"
    else:
        samples = f"samples {indices}"
    return f"{samples} of {key} ({type(dataset).__name__}) on rank {ranks.rank()}"


def note_origin(error: Exception, dataset: Any, key: str, index: int, files: list[str]) -> None:
    """Say below its traceback which sample raised it. `files` are those that the sample has opened."""
    file = f", whose last opened file is {files[-1]}" if files else ""
    error.add_note(f"This came from {name_samples(dataset, key, [index])}{file}.")


def collate(dataset: Any, key: str, found: list[tuple[int, Any]], collates: bool = True) -> MicroBatch:
    """From pairs of an index and a sample. Unless it `collates` them, the batch is their list."""
    indices = [index for index, _ in found]
    samples = [sample for _, sample in found]
    if not collates:
        return MicroBatch(samples, indices)
    try:
        batch = getattr(dataset, "collate", collate_with_padding)(samples)
    except Exception as error:
        error.add_note(f"This came from collating {name_samples(dataset, key, indices)}.")
        raise
    return MicroBatch(batch, indices)


class Fetcher:
    """Reads and collates a list of draws. From epoch `off_from`, the augmentations in `off` are left out."""

    def __init__(
        self,
        dataset: Any,
        seed: int,
        off: Iterable[str] = (),
        off_from: int = 0,
        *,
        key: str = "data.train",
        skip: bool = False,
        collates: bool = True,
    ) -> None:
        self.dataset = dataset
        self.seed = seed
        self.off = frozenset(off)
        self.off_from = off_from
        self.key = key
        self.skip = skip
        self.collates = collates
        self._generators = OwnGenerators(None)
        self._reads = 0
        known = list(getattr(dataset, "augmentations", ()))
        unknown = self.off.difference(known)
        if unknown:
            name = min(unknown)
            raise InputError(f'data.augmentations_off: data.train has no "{name}". {suggestion(name, known)}')

    def fetch(self, draws: list[Draw]) -> MicroBatch:
        replaced: list[Replaced] = []
        if self._generators or not self._reads:
            # A hook may have seeded or replaced them.
            self._generators = OwnGenerators(self.dataset)
        with seeds.state_kept(gpu=False):
            found = [self._read_or_replace(draw, replaced) for draw in draws]
            with self._generators.seeded("collate", self.seed, *draws[-1].key):
                micro_batch = collate(self.dataset, self.key, found, self.collates)
        return micro_batch._replace(replaced=tuple(replaced))

    def name(self, draws: list[Draw]) -> str:
        return name_samples(self.dataset, self.key, [draw.sample for draw in draws])

    def _read_or_replace(self, draw: Draw, replaced: list[Replaced]) -> tuple[int, Any]:
        try:
            return draw.sample, self._read(draw)
        except Exception as error:
            if not self.skip or isinstance(error, MemoryError) or len(self.dataset) == 1:
                raise
            for attempt in range(_REPLACEMENTS):
                # The choice depends on the draw alone, so it is the same on any rank and after any resume.
                shift = 1 + seeds.derive("replacement", self.seed, *draw.key, attempt) % (len(self.dataset) - 1)
                other = (draw.sample + shift) % len(self.dataset)
                try:
                    sample = self._read(Draw(draw.epoch, other))
                except Exception:
                    continue
                report = f"{type(error).__name__}: {error}\n{error.__notes__[-1]} Sample {other} takes its place."
                replaced.append(Replaced(draw.epoch, report))
                return other, sample
            error.add_note(f"None of {_REPLACEMENTS} other samples could be read in its place.")
            raise

    def _read(self, draw: Draw) -> Any:
        sample = self._read_seeded(draw)
        self._reads += 1
        # A data set may make its generator only when it first needs one. Looking for that grows ever rarer.
        if self._reads.bit_count() == 1:
            known = len(self._generators)
            self._generators = OwnGenerators(self.dataset)
            if len(self._generators) > known:
                return self._read_seeded(draw)
        return sample

    def _read_seeded(self, draw: Draw) -> Any:
        if self.off:
            # The epoch comes with each request, so long-lived workers need no message.
            self.dataset.augmentations_off = self.off if draw.epoch >= self.off_from else frozenset()
        seeds.seed_host(seeds.derive("sample", self.seed, *draw.key))
        with self._generators.seeded(self.seed, *draw.key), opened_files() as files:
            try:
                return self.dataset[draw.sample]
            except Exception as error:
                note_origin(error, self.dataset, self.key, draw.sample, files)
                raise
