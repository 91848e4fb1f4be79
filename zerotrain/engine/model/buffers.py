"""Keeps the model's buffers equal across ranks, and clean of a skipped step."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from zerotrain.engine.model.buffer_groups import (
    CHECKED,
    COUNTER,
    OWN,
    SAVED,
    SHARED,
    STATISTIC,
    UNSAVED,
    Group,
    Slot,
    joined,
    role_of,
)
from zerotrain.engine.model.entries import make_buffer
from zerotrain.engine.sharding.placement import Placement
from zerotrain.runtime.mesh import ranks
from zerotrain.torch_internals import NormBase, buffer_table, non_persistent_buffers

_PLAIN = (bool, int, float, str, tuple, torch.Size, type(None))

# The shape and type of each saved buffer, by name.
Layout = dict[str, tuple[torch.Size, torch.dtype]]


class _Snapshot(NamedTuple):
    groups: list[Group]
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
        spoilt = []
        changed = []
        for group in (group for group in self._step.groups if group.role in CHECKED):
            now = group.now()
            if now.is_floating_point():
                spoilt.append(group.spoilt(now, group.before))
            if group.role == SAVED and (ranks.size() > 1 or self._accumulates):
                changed.append((now.view(torch.uint8) != group.before.view(torch.uint8)).any())
        return spoilt, changed, [not self._agreed == self._step.layout == self._layout()]

    def spoilt_names(self) -> list[str]:
        groups = [g for g in self._step.groups if g.role in CHECKED and g.before.is_floating_point()]
        slots = [(g, slot, before) for g in groups for slot, before in zip(g.slots, g.parts(g.before), strict=True)]
        return [slot.name for group, slot, before in slots if group.spoilt(slot.now(), before)]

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
                    slot = Slot(prefix + key, module, key, tensor, tensor.data)
                    found[OWN if slot.name in self._own else role_of(module, key), tensor.dtype, tensor.device].append(
                        slot
                    )
        groups = [Group(role, slots, joined(slot.data for slot in slots)) for (role, _, _), slots in found.items()]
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
            for slot in group.slots if group.role != UNSAVED or with_attributes else ():
                buffer_table(slot.module)[slot.key], slot.tensor.data = slot.tensor, slot.data
            group.write(group.before)


def _saved(snapshot: _Snapshot) -> list[Group]:
    return [group for group in snapshot.groups if group.role == SAVED]


def _first_of_any_rank(names: Iterable[list[str]]) -> str | None:
    own = [name for of_group in names for name in of_group]
    return next((name for of_rank in ranks.all_gather_object(own[:1]) for name in of_rank), None)


def _of_first_rank(group: Group) -> torch.Tensor:
    flat = group.now()
    ranks.broadcast(flat)
    return flat


def _take_first(groups: Iterable[Group]) -> None:
    for group in groups if ranks.size() > 1 else ():
        group.write(_of_first_rank(group))
