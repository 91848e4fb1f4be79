"""Keeps the model's buffers equal across ranks, and clean of a skipped step."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from zerotrain.engine.model.entries import make_buffer
from zerotrain.engine.sharding.placement import Placement
from zerotrain.runtime.mesh import ranks
from zerotrain.torch_internals import NormBase, buffer_table, foreach_copy_, non_persistent_buffers

_STATISTICS = ("running_mean", "running_var")
_COUNT = "num_batches_tracked"
# A norm's running statistics, its count of batches, any other buffer in the state_dict, one whose shape or type
# differs between the ranks, as a cache's may, and one outside the state_dict.
STATISTIC, COUNTER, SAVED, OWN, UNSAVED = range(5)
SHARED = (STATISTIC, COUNTER, SAVED)
CHECKED = (STATISTIC, SAVED, OWN)


class BufferRef(NamedTuple):
    """Where a buffer stands. A model may write into the tensor, give it other `data`, or put another in its place."""

    name: str
    module: nn.Module
    key: str
    tensor: torch.Tensor
    data: torch.Tensor

    def now(self) -> torch.Tensor:
        """What stands there, or the remembered tensor if that is now of another kind."""
        buffers = buffer_table(self.module)
        data = self.data
        # A scripted module's table has no `get`.
        found = buffers[self.key] if self.key in buffers else None  # noqa: SIM401
        alike = found is not None and (found.shape, found.dtype, found.device) == (data.shape, data.dtype, data.device)
        return found.data if found is not None and alike else data


class BufferGroup(NamedTuple):
    """Buffers of one role and type, and one flat copy of their values."""

    role: int
    refs: list[BufferRef]
    before: torch.Tensor

    def now(self) -> torch.Tensor:
        return joined(ref.now() for ref in self.refs)

    def parts(self, flat: torch.Tensor) -> list[torch.Tensor]:
        parts = flat.split([ref.data.numel() for ref in self.refs])
        return [part.view(ref.data.shape) for part, ref in zip(parts, self.refs, strict=True)]

    def write(self, flat: torch.Tensor) -> None:
        pairs = zip((ref.now() for ref in self.refs), self.parts(flat), strict=True)
        # An expanded tensor cannot be written, so the model has not changed it either.
        if writable := [(tensor, part) for tensor, part in pairs if tensor.is_contiguous() or 0 not in tensor.stride()]:
            targets, sources = map(list, zip(*writable, strict=True))
            if self.role in (STATISTIC, COUNTER):
                foreach_copy_(targets, sources)
            else:
                list(map(torch.Tensor.copy_, targets, sources))

    def differing(self, other: torch.Tensor) -> list[str]:
        now = self.now()
        if torch.equal(now.view(torch.uint8), other.view(torch.uint8)):
            return []
        pairs = zip(self.refs, self.parts(now), self.parts(other), strict=True)
        return [ref.name for ref, *both in pairs if not torch.equal(*(t.reshape(-1).view(torch.uint8) for t in both))]

    def nonfinite(self, now: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
        """Whether a NaN is new. Masks and running extremes hold infinities on purpose, unlike a norm's statistics."""
        if self.role == STATISTIC:
            return (before.isfinite() & ~now.isfinite()).any()
        return (now.isnan() & ~before.isnan()).any()


def role_of(module: nn.Module, key: str) -> int:
    if key in non_persistent_buffers(module):
        return UNSAVED
    if isinstance(module, NormBase) and key in (*_STATISTICS, _COUNT):
        return COUNTER if key == _COUNT else STATISTIC
    return SAVED


def joined(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor if tensor.ndim == 1 else tensor.reshape(-1) for tensor in tensors])


_PLAIN = (bool, int, float, str, tuple, torch.Size, type(None))

# The shape and type of each saved buffer, by name.
Layout = dict[str, tuple[torch.Size, torch.dtype]]


class _Snapshot(NamedTuple):
    groups: list[BufferGroup]
    layout: Layout
    # The modules' plain attributes, in which they note what they have made of their buffers.
    attributes: dict[nn.Module, dict[str, Any]]


class Buffers:
    def __init__(self, model: nn.Module, synchronised: set[nn.Module], placement: Placement) -> None:
        self._modules = [(f"{name}." * bool(name), module) for name, module in model.named_modules()]
        norms = [module for _, module in self._modules if isinstance(module, NormBase)]
        self._averaged = any(norm not in synchronised for norm in norms) and ranks.size() > 1
        self.synchronised = synchronised
        self._placement = placement
        self._accumulates = placement.config.accumulate > 1
        self._step, self._agreed, self._own = _Snapshot([], {}, {}), self._layout(), set[str]()

    def remember(self) -> None:
        """Note all buffers as a step begins."""
        self._step = _Snapshot([], {}, {})
        # A step of several micro-batches may have to be repeated.
        self._step = self._snapshot(every_module=self._accumulates)

    def inspect(self) -> tuple[list[torch.Tensor], list[torch.Tensor], list[bool]]:
        """Flags: that the step spoilt a saved buffer, that it changed one which ranks share, and their layout."""
        nonfinite = []
        changed = []
        for group in (group for group in self._step.groups if group.role in CHECKED):
            now = group.now()
            if now.is_floating_point():
                nonfinite.append(group.nonfinite(now, group.before))
            if group.role == SAVED and (ranks.size() > 1 or self._accumulates):
                changed.append((now.view(torch.uint8) != group.before.view(torch.uint8)).any())
        return nonfinite, changed, [not self._agreed == self._step.layout == self._layout()]

    def nonfinite_names(self) -> list[str]:
        groups = [g for g in self._step.groups if g.role in CHECKED and g.before.is_floating_point()]
        refs = [(g, ref, before) for g in groups for ref, before in zip(g.refs, g.parts(g.before), strict=True)]
        return [ref.name for group, ref, before in refs if group.nonfinite(ref.now(), before)]

    def undo(self, with_attributes: bool = False) -> None:
        self._restore(self._step, with_attributes)

    def check(self, changed: bool, reshaped: bool) -> None:
        """Before an update: no saved buffer but a norm's may follow the parts of the batch. All ranks call this."""
        if reshaped:
            self._agree()
        if not (changed or reshaped) or "split_state" in self._placement.departed:
            return
        if changed and self._accumulates:
            name = _first_of_any_rank(group.differing(group.before) for group in _saved(self._step))
            self._placement.depart(
                "split_state",
                f"The buffer {name} changes with each micro-batch, so it does not see the step's batch as a whole.",
                "Set engine.accumulate=1, update it in a hook, or register it with persistent=False if it is a cache.",
            )
        elif ranks.size() > 1:
            groups = _saved(self._snapshot() if reshaped else self._step)
            if name := _first_of_any_rank(group.differing(_of_first_rank(group)) for group in groups):
                self._placement.depart(
                    "split_state",
                    f"The buffer {name} differs between ranks, and only rank 0's value can be kept.",
                    "Give it one value on all ranks, as with an all_reduce of what goes into it, train on one rank, "
                    "or register it with persistent=False if it is a cache.",
                )

    def share(self, changed: bool, reshaped: bool) -> None:
        """After an update, give all ranks the same buffers. So it never matters when a run saves or evaluates.

        Running statistics take the ranks' mean change, which leaves frozen layers exact. Other buffers take rank 0's
        value, as under torch's DDP: nothing says that a mean would make sense.
        """
        if self._averaged and (norms := [g for g in self._step.groups if g.role in (STATISTIC, COUNTER)]):
            shares = {STATISTIC: 1, COUNTER: ranks.size() * (ranks.rank() == 0)}
            changes = ranks.all_reduce(torch.cat([(g.now() - g.before) * shares[g.role] for g in norms])) / ranks.size()
            for group, change in zip(norms, changes.split([len(g.before) for g in norms]), strict=True):
                group.write(group.before + change.to(group.before.dtype))
        if changed or reshaped:
            _take_first(_saved(self._snapshot() if reshaped else self._step))

    def equalise(self) -> None:
        """Take rank 0's value of every saved buffer, as a hook may have written on one rank."""
        self._agree()
        _take_first(group for group in self._snapshot().groups if group.role in SHARED)

    @contextlib.contextmanager
    def set_aside(self, of_any_shape: bool = False, weights_written: Collection[str] = ()) -> Iterator[None]:
        """Inside, all ranks have rank 0's buffers. Afterwards each has its own again, whatever was done to them."""
        first = self._agree()
        snapshot = self._snapshot(every_module=True)
        # Only a save can use another rank's cache, since the model has noted the size of its own.
        if of_any_shape and ranks.rank():
            for name in self._own:
                make_buffer(self._modules[0][1], name, first.get(name))
        groups = self._snapshot().groups if self._own else snapshot.groups
        _take_first(group for group in groups if group.role in SHARED or (of_any_shape and group.role == OWN))
        try:
            yield
        finally:
            self._restore(snapshot, bool(weights_written))

    def _agree(self) -> Layout:
        """Find the buffers that the ranks cannot share. Return rank 0's layout."""
        self._agreed = self._layout()
        layouts = ranks.all_gather_object(self._agreed)
        self._own = {name for layout in layouts for name in layout if len({of.get(name) for of in layouts}) > 1}
        return layouts[0]

    def _layout(self) -> Layout:
        return {
            prefix + key: (tensor.shape, tensor.dtype)
            for prefix, module in self._modules
            for key, tensor in buffer_table(module).items()
            if tensor is not None and key not in non_persistent_buffers(module)
        }

    def _snapshot(self, every_module: bool = False) -> _Snapshot:
        found = defaultdict(list)
        attributes = {}
        for prefix, module in self._modules:
            if every_module or (len(buffer_table(module)) and not isinstance(module, NormBase)):
                attributes[module] = {key: value for key, value in vars(module).items() if type(value) in _PLAIN}
            for key, tensor in buffer_table(module).items():
                if tensor is not None and tensor.layout is torch.strided and not tensor.is_quantized:
                    ref = BufferRef(prefix + key, module, key, tensor, tensor.data)
                    found[OWN if ref.name in self._own else role_of(module, key), tensor.dtype, tensor.device].append(
                        ref
                    )
        groups = [BufferGroup(role, refs, joined(ref.data for ref in refs)) for (role, _, _), refs in found.items()]
        return _Snapshot(groups, self._layout(), attributes)

    def _restore(self, snapshot: _Snapshot, with_attributes: bool = False) -> None:
        """A cache outside the state_dict keeps a new shape, unless the attributes that note its size go back too."""
        layout = self._layout()
        if with_attributes := with_attributes or layout != snapshot.layout:
            for module, attributes in snapshot.attributes.items():
                vars(module).update(attributes)
            for name in layout.keys() - snapshot.layout.keys():
                make_buffer(self._modules[0][1], name, None)
        for group in snapshot.groups:
            for ref in group.refs if group.role != UNSAVED or with_attributes else ():
                buffer_table(ref.module)[ref.key], ref.tensor.data = ref.tensor, ref.data
            group.write(group.before)


def _saved(snapshot: _Snapshot) -> list[BufferGroup]:
    return [group for group in snapshot.groups if group.role == SAVED]


def _first_of_any_rank(names: Iterable[list[str]]) -> str | None:
    own = [name for of_group in names for name in of_group]
    return next((name for of_rank in ranks.all_gather_object(own[:1]) for name in of_rank), None)


def _of_first_rank(group: BufferGroup) -> torch.Tensor:
    flat = group.now()
    ranks.broadcast(flat)
    return flat


def _take_first(groups: Iterable[BufferGroup]) -> None:
    for group in groups if ranks.size() > 1 else ():
        group.write(_of_first_rank(group))
