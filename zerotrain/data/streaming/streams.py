"""One interface for every kind of iterable data set: the user's own, Hugging Face's, and webdataset's."""

import copy
import functools
import inspect
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import ChainDataset

from zerotrain.data.generators import OwnGenerators
from zerotrain.errors import InputError
from zerotrain.protocols import has


class GeneratorStream:
    """Makes a generator anew for each pass."""

    def __init__(self, make: Callable[[], Iterator[Any]]) -> None:
        self.make = make

    def __iter__(self) -> Iterator[Any]:
        return self.make()


class StreamAdapter:
    """`most_parts` is how many parts it can be cut into. If that is 0, `why_whole` may say why."""

    is_users = True
    # Whether a state that is taken between two passes leads to the start of the second.
    state_spans_passes = True

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.most_parts: float = math.inf if has(dataset, "shard") else 0
        self.why_whole: str | None = None
        self.keeps_place = has(dataset, "state_dict") and has(dataset, "load_state_dict")
        self.has_unseeded_generators = False
        # The data set's attributes when the part was cut, and those of them that the part has as they were.
        self._fields: dict[str, Any] = {}
        self._uncut: set[str] = set()

    def part(self, index: int, count: int) -> Any:
        """The data set that yields this part alone."""
        # A program may train on its own object again, which must not then be cut a second time.
        own = copy.copy(self.dataset) if count > 1 else self.dataset
        made = own.shard(index, count) if self.most_parts else None
        part = own if made is None else made
        self._fields = dict(_fields(self.dataset))
        self._uncut = {name for name, value in _fields(part).items() if self._fields.get(name, part) is value}
        if self.has_unseeded_generators:
            OwnGenerators(part).seed("part", index)
        return part

    def follow_changes(self, part: Any) -> None:
        """Give the part, which is a copy, what has been assigned to the data set since it was cut."""
        if not self.is_users:
            return
        for name, value in _fields(self.dataset).items():
            if name in self._fields and self._fields[name] is value:
                continue
            if name in self._fields and name not in self._uncut:
                raise InputError(
                    f"The attribute {name} of data.train has been changed after shard() gave each part its own. "
                    "Make the change in its method set_epoch(epoch)."
                )
            self._fields[name] = value
            self._uncut.add(name)
            _fields(part)[name] = value

    def set_epoch(self, part: Any, epoch: int) -> None:
        if has(part, "set_epoch"):
            part.set_epoch(epoch)
        elif isinstance(part, ChainDataset) and isinstance(part.datasets, list | tuple):
            for inner in part.datasets:
                adapter_for(inner, "data.train").set_epoch(inner, epoch)

    def check_same_when_rebuilt(self, key: str) -> None:
        """Raise if building it again, as for validation, would draw the line between the splits elsewhere."""


class _HuggingFace(StreamAdapter):
    is_users = False
    state_spans_passes = False

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        stages = _stages(dataset._ex_iterable)
        self._cuts = [stage for stage in stages if _goes_by_position(stage)]
        if self._cuts:
            self.why_whole = "it chooses its samples by their position, with take, skip or with_indices"
        elif any(_repeats_by_length(stage) for stage in stages):
            self.why_whole = "its short parts would be repeated more often than its long ones"
        self.most_parts = 0 if self.why_whole else dataset.num_shards
        # A state leaves out the samples that wait in a shuffle buffer, so a resume from it would lose them.
        self.keeps_place = not any("BufferShuffled" in type(stage).__name__ for stage in stages)

    def part(self, index: int, count: int) -> Any:
        if count > 1:
            return self.dataset.shard(num_shards=count, index=index, contiguous=False)
        return self.dataset

    def set_epoch(self, part: Any, epoch: int) -> None:
        # It would go back to a loaded state at the start of every pass that has the same epoch.
        part._starting_state_dict = None
        # An epoch reorders the files, unless take or skip forbid that, and reseeds every shuffle even if they do.
        is_indexed = any(getattr(cut, "with_indices", False) for cut in self._cuts)
        if not is_indexed and not self._generators_before_cuts():
            part.set_epoch(epoch)

    def check_same_when_rebuilt(self, key: str) -> None:
        for generator in self._generators_before_cuts():
            entropy = getattr(generator.bit_generator._seed_seq, "entropy", None)
            # numpy takes 128 bits from the system where it is given no seed.
            if isinstance(entropy, int) and entropy.bit_length() > 64:
                raise InputError(
                    f"{key} is shuffled without a seed before take or skip, so it has other samples each time that "
                    "it is built, and the validation set's among them. Give that shuffle a seed."
                )

    def _generators_before_cuts(self) -> list[Any]:
        return [stage.generator for cut in self._cuts for stage in _stages(cut) if hasattr(stage, "generator")]


class _WebDataset(StreamAdapter):
    is_users = False

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        source = dataset.pipeline[0]
        urls = getattr(source, "urls", None)
        self.most_parts = math.inf if urls is None else len(urls)
        self._repeats = dataset.repetitions != 1 and "Resampled" not in type(source).__name__
        is_cut_short = self._repeats and dataset.nsamples > 0 and not any(map(_shuffles, dataset.pipeline))
        if is_cut_short or any(map(_slices, dataset.pipeline)):
            self.most_parts = 0
            self.why_whole = "it chooses its samples by their position, with slice or with_epoch"

    def part(self, index: int, count: int) -> Any:
        """Its own splitters give way to ours, which comes before any shuffle."""
        library = sys.modules["webdataset"]
        part = copy.copy(self.dataset)
        splitters = (library.split_by_node, library.split_by_worker, library.single_node_only)
        first, *rest = (stage for stage in part.pipeline if stage not in splitters)
        part.pipeline = [first, functools.partial(_every, index, count), *rest]
        if count > 1 and self._repeats:
            # Each part would repeat by itself, and a short one more often.
            part.repetitions = 1
        return part

    def set_epoch(self, part: Any, epoch: int) -> None:
        for stage in reversed(part.pipeline):
            if _slices(stage):
                # What comes before it keeps its order, or the slice would have other samples in each pass.
                epoch = 0
            elif isinstance(stage, sys.modules["webdataset"].detshuffle):
                # It counts its passes, from -1.
                stage.epoch = epoch - 1


def adapter_for(dataset: Any, key: str) -> StreamAdapter:
    if _is_a(dataset, "datasets", "IterableDataset"):
        if dataset._distributed:
            raise InputError(
                f"{key} is split already, and zerotrain splits it itself. Leave out split_dataset_by_node."
            )
        return _HuggingFace(dataset)
    if _is_a(dataset, "webdataset", "DataPipeline"):
        return _WebDataset(dataset)
    if has(dataset, "state_dict") != has(dataset, "load_state_dict"):
        raise InputError(f"{key} ({type(dataset).__name__}) needs both state_dict and load_state_dict, or neither.")
    return StreamAdapter(dataset)


def check_repeatable(dataset: Any, key: str) -> None:
    if inspect.isgenerator(dataset):
        raise InputError(f"{key} is a generator, and must be read more than once. Give the function that makes it.")


def _is_a(dataset: Any, library: str, name: str) -> bool:
    return isinstance(dataset, getattr(sys.modules.get(library), name, ()))


def _every(index: int, count: int, shards: Iterator[Any]) -> Iterator[Any]:
    return itertools.islice(shards, index, None, count)


def _fields(dataset: Any) -> dict[str, Any]:
    return getattr(dataset, "__dict__", {})


def _stages(stage: Any) -> list[Any]:
    """A stage of a Hugging Face stream, and all that come before it."""
    earlier = list(getattr(stage, "ex_iterables", ()))
    single = getattr(stage, "ex_iterable", None)
    if single:
        earlier.append(single)
    return [stage, *itertools.chain.from_iterable(map(_stages, earlier))]


def _goes_by_position(stage: Any) -> bool:
    """Each part would count from its own start, and so keep other samples than the whole stream does."""
    return type(stage).__name__.startswith(("Skip", "Take", "Step")) or getattr(stage, "with_indices", False)


def _repeats_by_length(stage: Any) -> bool:
    return getattr(stage, "num_times", 1) is None or getattr(stage, "stopping_strategy", None) == "all_exhausted"


def _slices(stage: Any) -> bool:
    return getattr(stage, "f", None) is itertools.islice


def _shuffles(stage: Any) -> bool:
    """Whether a stage of a webdataset has a shuffle buffer. One of size 0 stands for shardshuffle=False."""
    is_shuffle = "shuffle" in getattr(getattr(stage, "f", None), "__name__", "")
    return bool(getattr(stage, "bufsize", 0)) or (is_shuffle and all(stage.args[:1]))
