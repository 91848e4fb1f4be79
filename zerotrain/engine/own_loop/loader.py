"""`engine.prepare`: a loader that gives each rank its share of each batch, and resumes at its place.

Rank 0 decides what each batch holds, as the one process of the plain script did. For a DataLoader with a sampler it
sends the indices, and each rank reads its own samples. For any other it reads the batch, and sends that.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from zerotrain.engine.model.notes import Notes
from zerotrain.engine.sharding.requests import Requests
from zerotrain.engine.weighting.shares import RankShare
from zerotrain.errors import InputError
from zerotrain.runtime import devices, seeds
from zerotrain.runtime.mesh.mesh import RankGroup
from zerotrain.tensors.batches import map_tensors, to_device
from zerotrain.torch_internals import has_storage, tree_leaves

T = TypeVar("T")

# Indices are small, so those of this many batches travel together.
_BATCHES_AT_ONCE = 1024
_SETTINGS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers"),
)


@dataclass
class _Place:
    """How far an epoch has come. From the generators as they were at its start, it has the same order again."""

    generators: dict[str, Any]
    batches: int = 0
    # Of the indices of those batches.
    digest: int = 0


@dataclass
class _Epoch:
    place: _Place
    # After a load: where the saved epoch stood, and the generators as they were at the save.
    saved: _Place | None = None
    saved_generators: dict[str, Any] | None = None
    # The indices of the batches that the workers have been given, and the loop has not.
    ahead: collections.deque[list[Any]] = field(default_factory=collections.deque)


class Loaders:
    """The prepared loaders of one engine, and the shares of the batches that they have given out."""

    def __init__(self, requests: Requests, world: RankGroup, notes: Notes) -> None:
        self.world = world
        self.notes = notes
        self._requests = requests
        self._loaders: list[PreparedLoader] = []
        # What a checkpoint has for each loader. The loop may prepare its loaders after it has loaded that.
        self._saved: list[Any] = []
        self._latest: RankShare | None = None
        self._shares: WeakKeyDictionary[torch.UntypedStorage, RankShare] = WeakKeyDictionary()

    def prepare(self, loader: Iterable[Any]) -> "PreparedLoader":
        if isinstance(loader, PreparedLoader):
            return loader
        prepared = PreparedLoader(loader, self)
        if self._saved:
            prepared.restore(self._saved.pop(0))
        self._loaders.append(prepared)
        return prepared

    def state(self) -> list[Any]:
        """All ranks call this. For each loader, it has each rank's state."""
        if not self._loaders:
            return []
        by_rank = self.world.all_gather_object([loader.state() for loader in self._loaders])
        return [list(states) for states in zip(*by_rank, strict=True)]

    def restore(self, saved: list[Any]) -> None:
        for loader, states in zip(self._loaders, saved, strict=False):
            loader.restore(states)
        self._saved = saved[len(self._loaders) :]

    def close(self) -> None:
        for loader in self._loaders:
            loader.stop_workers()

    def share_of(self, inputs: Any) -> RankShare | None:
        """That of the batch which these tensors belong to. If they were computed from it, it is the latest one."""
        if self._latest is not None:
            for leaf in tree_leaves(inputs):
                if type(leaf) is torch.Tensor and has_storage(leaf) and leaf.untyped_storage() in self._shares:
                    return self._shares[leaf.untyped_storage()]
        return self._latest

    def give_out(self, batch: T, total: int) -> T:
        """This rank's part of a batch of `total` samples, on its device."""
        share = RankShare(len(self.own_part(range(total))), total)
        batch = to_device(batch, devices.current())
        tensors: list[torch.Tensor] = []
        map_tensors(batch, tensors.append)
        self._shares.update({tensor.untyped_storage(): share for tensor in tensors if has_storage(tensor)})
        self._latest = share
        return batch

    def own_part(self, samples: Any) -> Any:
        """No rank is left with nothing, which few models could take. So a batch that is too short goes to all."""
        if len(samples) < self.world.size:
            return samples
        each, left_over = divmod(len(samples), self.world.size)
        rank = self.world.rank
        start = rank * each + min(rank, left_over)
        return samples[start : start + each + (rank < left_over)]

    def of_first_rank(self, items: Iterator[T], at_once: int) -> Iterator[T]:
        while True:
            chunk = list(itertools.islice(items, at_once))
            if self.world.size > 1:
                self._requests.wait_for_all()
                chunk = self.world.broadcast_object(to_device(chunk, "cpu") if at_once == 1 else chunk)
            yield from chunk
            if len(chunk) < at_once:
                return


class PreparedLoader:
    """Its other attributes, such as `dataset` and `batch_size`, are those of the loader that it was made from."""

    def __init__(self, loader: Any, loaders: Loaders) -> None:
        self._loader: Any = loader
        if not isinstance(loader, Iterable) or isinstance(loader, torch.nn.Module):
            raise InputError(f"engine.prepare takes a loader, and is given {type(loader).__name__}.")
        self._loaders = loaders
        self._samplers = [getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", 0), "sampler", 0)]
        if any(isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1 for sampler in self._samplers):
            raise InputError(
                "The loader has a DistributedSampler, and so gives each rank its share already. "
                "Leave out either the sampler or engine.prepare."
            )
        # The epoch that last gave a batch, unless it has ended, and the one that is next to begin.
        self._current: _Epoch | None = None
        self._next: _Epoch | None = None

        is_torchs = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
        self._collates = is_torchs and self._loader.batch_sampler is not None
        self._has_indices = self._collates and not isinstance(self._loader.dataset, IterableDataset)
        self._reader = self._new_reader()

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        # A copy is asked for attributes before it has any.
        return getattr(vars(self).get("_loader"), name)

    def __iter__(self) -> Iterator[Any]:
        epoch = self._next or _Epoch(_Place(self._generators()))
        if epoch.saved:
            self._set_generators(epoch.place.generators)
        self._next = epoch
        batches = self._by_indices(epoch) if self._has_indices else self._from_first_rank(epoch)
        return self._counted(epoch, batches)

    def state(self) -> dict[str, Any]:
        epoch = self._next or self._current
        place = (epoch.saved or epoch.place) if epoch else None
        return {"place": vars(place) if place else None, "generators": self._generators()}

    def restore(self, by_rank: Sequence[dict[str, Any]]) -> None:
        state = by_rank[self._loaders.world.rank % len(by_rank)]
        self._set_generators(state["generators"])
        self._current = None
        self._next = None
        if state["place"]:
            saved = _Place(**state["place"])
            self._next = _Epoch(_Place(saved.generators), saved, state["generators"])

    def stop_workers(self) -> None:
        """Left to the garbage collector, each persistent one would take seconds to end."""
        self._reader = self._new_reader()

    def _new_reader(self) -> Any:
        loader = self._loader
        if not self._collates:
            return loader
        settings = {key: getattr(loader, key) for key in _SETTINGS}
        if self._has_indices:
            rank = self._loaders.world.rank
            settings["worker_init_fn"] = functools.partial(_start_worker, rank, loader.worker_init_fn)
            return DataLoader(loader.dataset, batch_sampler=_Calling(self._own_indices), **settings)
        settings |= {"collate_fn": list, "pin_memory": False}
        return DataLoader(loader.dataset, loader.batch_size, drop_last=loader.drop_last, **settings)

    def _counted(self, epoch: _Epoch, batches: Iterator[Any]) -> Iterator[Any]:
        self._next = None
        for batch in batches:
            epoch.place.batches += 1
            self._current = epoch
            yield batch
        self._current = None

    def _by_indices(self, epoch: _Epoch) -> Iterator[Any]:
        reader = iter(self._reader)

        def batches() -> Iterator[Any]:
            for batch in reader:
                indices = epoch.ahead.popleft()
                epoch.place.digest = _digest(epoch.place.digest, indices)
                yield self._loaders.give_out(batch, len(indices))

        return batches()

    def _own_indices(self) -> Iterator[list[Any]]:
        """The reader calls this as it begins an epoch. All ranks run the sampler, to keep their generators in step."""
        epoch = self._next
        assert epoch is not None

        def indices() -> Iterator[list[Any]]:
            batches = self._loaders.of_first_rank(map(list, self._loader.batch_sampler), _BATCHES_AT_ONCE)
            for batch in self._after_saved_place(epoch, batches):
                epoch.ahead.append(batch)
                yield self._loaders.own_part(batch)

        return indices()

    def _from_first_rank(self, epoch: _Epoch) -> Iterator[Any]:
        loaders = self._loaders
        batches = iter(self._reader if loaders.world.rank == 0 else ())
        for batch in loaders.of_first_rank(self._after_saved_place(epoch, batches), at_once=1):
            if self._collates:
                yield loaders.give_out(self._loader.collate_fn(loaders.own_part(batch)), len(batch))
            elif loaders.world.size == 1:
                yield to_device(batch, devices.current())
            else:
                total = _length_of(batch)
                yield loaders.give_out(_cut(batch, total, loaders.own_part), total)

    def _after_saved_place(self, epoch: _Epoch, batches: Iterator[T]) -> Iterator[T]:
        saved = epoch.saved
        if saved and epoch.saved_generators:
            for batch in itertools.islice(batches, saved.batches):
                if self._has_indices:
                    epoch.place.digest = _digest(epoch.place.digest, batch)
            if epoch.place.digest != saved.digest:
                self._loaders.notes.depart(
                    "stream_order",
                    f"The loader's first {saved.batches} batches are not those that the saved epoch began with.",
                    "Keep its data and batch size, and let its sampler draw from torch's generator or from its epoch.",
                )
            epoch.place.batches = saved.batches
            epoch.saved = None
            self._set_generators(epoch.saved_generators)
        yield from batches

    def _own_generators(self) -> list[torch.Generator]:
        found = [getattr(owner, "generator", None) for owner in (self._loader, *self._samplers)]
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _generators(self) -> dict[str, Any]:
        return {"global": seeds.get_state(), "own": [generator.get_state() for generator in self._own_generators()]}

    def _set_generators(self, states: dict[str, Any]) -> None:
        seeds.set_state(states["global"])
        for generator, state in zip(self._own_generators(), states["own"], strict=False):
            generator.set_state(state)


class _Calling:
    """An iterable whose iterators a function makes."""

    def __init__(self, function: Callable[[], Iterator[Any]]) -> None:
        self._function = function

    def __iter__(self) -> Iterator[Any]:
        return self._function()


def _start_worker(rank: int, users_function: Callable[[int], None] | None, worker: int) -> None:
    """All ranks' workers would augment their samples with the same random numbers."""
    if rank:
        seeds.seed_host(seeds.derive("worker", torch.initial_seed(), rank))
    if users_function:
        users_function(worker)


def _digest(earlier: int, indices: Any) -> int:
    return xxhash.xxh32_intdigest(repr(indices).encode(), earlier)


def _length_of(batch: Any) -> int:
    tensors: list[torch.Tensor] = []
    map_tensors(batch, tensors.append)
    lengths = sorted({len(tensor) for tensor in tensors if tensor.ndim})
    if len(lengths) != 1:
        raise InputError(
            f"engine.prepare cannot tell the samples of a batch apart, since its tensors have the lengths {lengths}. "
            "Give it a DataLoader with a batch_size, which then collates each rank's own samples."
        )
    return lengths[0]


def _cut(batch: Any, total: int, own_part: Callable[[Any], Any]) -> Any:
    """Tensors and arrays have a row for each sample, and so has a list of as many other things."""

    def cut(value: Any) -> Any:
        if isinstance(value, dict):
            return type(value)({key: cut(part) for key, part in value.items()})
        if type(value) in (list, tuple):
            is_a_column = len(value) == total and not any(hasattr(part, "shape") for part in value)
            return own_part(value) if is_a_column else type(value)(map(cut, value))
        return map_tensors(value, lambda rows: own_part(rows) if rows.ndim else rows, method="__array__")

    return cut(batch)
