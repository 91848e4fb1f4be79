"""Brings what the model or a hook has written into a weight to the master weights, where the engine keeps it."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import xxhash

from zerotrain.engine.gating.gathered_weights import as_gathered
from zerotrain.engine.gating.write_tracking import (
    WriteTracked,
    is_shown_to_numpy,
    listening,
    mix_in,
    plain_data,
    unmix,
    write_count,
)
from zerotrain.engine.sharding.agreement import checksum
from zerotrain.engine.transforms.precision import weight_dtype
from zerotrain.errors import InputError
from zerotrain.runtime import devices
from zerotrain.runtime.mesh import ranks
from zerotrain.tensors.batches import to_host_at_once

if TYPE_CHECKING:
    from zerotrain.engine.sharding.placement import Placement

_NONE = -1
# Ranks keep close together in a backward pass, so one that has not asked for a weight by then never will.
_SECONDS_IN_BACKWARD = 60.0


class Writes:
    def __init__(self, placement: "Placement") -> None:
        self._placement = placement
        self._names = list(placement.originals)
        # The whole new values, until `settle`. For a weight that is not sharded, they are the weight itself.
        self.written: dict[str, torch.Tensor] = {}
        self._whole: dict[str, torch.Tensor] = {}
        self._marks: list[tuple[int, torch.Tensor]] = []
        # Sharded weights that were gathered between passes, with their stamps.
        self._borrowed: dict[str, tuple[torch.Tensor, int]] = {}

    def watch(self) -> None:
        """Once the engine has taken its parameters."""
        placement = self._placement
        self._whole = {
            n: original
            for n, original in placement.originals.items()
            if not (placement.gathers and n in placement.spans)
        }
        for original in self._whole.values():
            mix_in(original, WriteTracked)
        self.mark()

    def release(self) -> None:
        self._whole = {}
        self._marks = []
        self._borrowed = {}
        for original in self._placement.originals.values():
            unmix(original)

    def mark(self) -> None:
        """What has been written since `collect` was the engine's own doing."""
        self._marks = [(write_count(weight), plain_data(weight)) for weight in self._whole.values()]

    def collect(self) -> bool:
        """Note what has been written since `mark`. Return whether anything waits for `settle`."""
        for (name, weight), (before, home) in zip(self._whole.items(), self._marks, strict=True):
            if write_count(weight) != before or self._differs_from_master(name, weight):
                self.written[name] = weight
            # Engines update views of their own buffers. An assignment, or cuDNN, moves a weight out of those.
            if name in self._placement.spans and weight.data_ptr() != home.data_ptr():
                weight.data = home.copy_(self._fitting(name, plain_data(weight)))
        for name, (weight, before) in self._borrowed.items():
            if _loan_stamp(weight) != before:
                self.written[name] = plain_data(weight).contiguous()
        self._borrowed = {}
        return bool(self.written)

    def borrow(self, name: str) -> torch.Tensor:
        """A sharded weight, between passes. Ranks that do not ask for it serve when they come to `meet`."""
        while name not in self._borrowed:
            self._ask(self._names.index(name), name)
        return self._borrowed[name][0]

    def ask_for_gradient(self, name: str) -> None:
        """In the same way. Another rank's wish may be served first."""
        self._ask(len(self._names) + self._names.index(name), f"The gradient of {name}")

    def fetch(self, name: str) -> torch.Tensor:
        """A sharded weight in the backward pass. No rank can serve another there, so all must ask for it."""
        placement = self._placement
        # The engine's own streams may be moving the pieces.
        devices.synchronize()
        asked = None
        while asked != name:
            try:
                seconds = min(_SECONDS_IN_BACKWARD, placement.config.timeout / 2)
                asked = self._names[ranks.side_vote_within(seconds, self._names.index(name), False, True)[0]]
            except RuntimeError as error:
                raise InputError(
                    f"{name} is sharded, and a backward hook reads it from outside its unit on some ranks only. "
                    "Read it in forward and give the hook that value, or set engine.units=[]."
                ) from error
            weight = self._gathered(asked)
        return self.written.get(name, weight).to(weight_dtype(placement.config))

    def meet(self, last: bool = False) -> None:
        """Serve the ranks that borrow, and then settle. For the `last` time after a hook, which may itself meet."""
        while True:
            # Loans must stand while another rank still asks, since the pieces do not have what was written into them.
            wrote = any(_loan_stamp(weight) != before for weight, before in self._borrowed.values())
            asked, any_wrote, inside = ranks.side_vote(_NONE, wrote or self._has_whole_writes(), not last)
            if asked != _NONE:
                self._lend(asked)
                continue
            self.collect()
            if any_wrote:
                self.settle()
            self.mark()
            if not (last and inside):
                return

    def settle(self) -> None:
        """All ranks call this, after `collect`, if any has something to settle."""
        placement = self._placement
        written = dict(self.written)
        self.written.clear()
        sums = to_host_at_once({name: checksum(self._fitting(name, values)) for name, values in written.items()})
        everyones = ranks.all_gather_object({name: float(value) for name, value in sums.items()})
        names = [name for name in self._names if any(name in of_rank for of_rank in everyones)]
        differing: list[str] = []
        for name in names:
            if len({of_rank.get(name) for of_rank in everyones}) > 1:
                written[name] = self._of_first_rank(name, written.get(name), differing)
        placement.changing(names)
        pieces = placement.held_pieces()
        rounded = len(names)
        for i, name in enumerate(names):
            if piece := pieces.get(name):
                run = plain_data(written[name]).view(-1)[piece.start : piece.stop].to(piece.weight.device)
                if run.dtype == piece.weight.dtype:
                    piece.weight.copy_(run)
                elif not torch.equal(run, piece.weight.to(run.dtype)):
                    rounded = min(rounded, i)
        if placement.config.half_weights and (rounded := -ranks.all_max(-rounded)[0]) < len(names):
            raise InputError(
                f"{names[rounded]} is written in half precision, which would round its fp32 master weights. "
                "Set engine.half_weights=False, or write it in a hook at engine.zero=3."
            )
        if placement.gathers and not pieces.keys().isdisjoint(names):
            placement.adapter.refresh()
        if differing:
            placement.depart(
                "split_state",
                f"{differing[0]} is written differently on each rank, and only rank 0's value can be kept.",
                "Write it alike on every rank, as after an all_reduce of what goes into it, or train on one rank.",
            )

    @contextlib.contextmanager
    def undone(self, found: set[str]) -> Iterator[None]:
        """Afterwards the weights are as they were. `found` is then filled with those that had been written."""
        placement = self._placement
        before = dict[str, torch.Tensor]()
        names = {id(original): name for name, original in placement.originals.items()}

        def keep(weight: Any) -> None:
            if (name := names.get(id(getattr(weight, "_stands_for", weight)))) and name not in before:
                before[name] = plain_data(weight).to("cpu", memory_format=torch.contiguous_format, copy=True)

        with listening(keep):
            yield
        self.collect()
        found.update(self.written)
        self.written.clear()
        for name in sorted(found):
            if name not in before:
                raise InputError(
                    f"An evaluation writes {name} in a way that cannot be undone. Write it only in training."
                )
            if name in self._whole:
                plain_data(self._whole[name]).copy_(before[name])
            elif (piece := placement.held_pieces()[name]).weight.dtype == before[name].dtype:
                piece.weight.copy_(before[name].view(-1)[piece.start : piece.stop])
        if found and placement.gathers:
            placement.adapter.refresh()
        self.mark()

    def _has_whole_writes(self) -> bool:
        marks = zip(self._whole.items(), self._marks, strict=True)
        changed = (write_count(w) != before or self._differs_from_master(name, w) for (name, w), (before, _) in marks)
        return bool(self.written) or any(changed)

    def _differs_from_master(self, name: str, weight: torch.Tensor) -> bool:
        """For a write through numpy, which only the values show."""
        if name not in self._placement.spans or not is_shown_to_numpy(weight):
            return False
        piece = self._placement.held_pieces()[name]
        own = plain_data(weight).reshape(-1)[piece.start : piece.stop]
        return not torch.equal(own, piece.weight.to(own))

    def _ask(self, number: int, what: str) -> None:
        try:
            asked = ranks.side_vote(number, False, True)[0]
        except RuntimeError as error:
            raise InputError(
                f"{what} is sharded, and was read here after the other ranks had gone on without the engine. "
                "Read it on all ranks, or call engine.state_dict() on all of them for the weights."
            ) from error
        self._lend(asked)

    def _lend(self, number: int) -> None:
        """The numbers after those of the weights stand for their gradients."""
        if number >= len(self._names):
            self._placement.visible_gradients.lend(self._names[number - len(self._names)])
            return
        name = self._names[number]
        weight = self._gathered(name)
        if name not in self._borrowed:
            weight = as_gathered(self.written.get(name, weight).detach(), self._placement.originals[name])
            self._borrowed[name] = weight, _loan_stamp(weight)

    def _gathered(self, name: str) -> torch.Tensor:
        return self._placement.joined({name: self._placement.held_pieces()[name].weight})[name]

    def _fitting(self, name: str, values: torch.Tensor) -> torch.Tensor:
        if name in self._placement.spans and tuple(values.shape) != self._placement.shapes[name]:
            raise InputError(f"{name} has been given another shape. Make it as large as it will get, and mask it.")
        return values

    def _of_first_rank(self, name: str, values: torch.Tensor | None, differing: list[str]) -> torch.Tensor:
        """A frozen weight follows rank 0, and joins `differing`. One that trains has no right value."""
        placement = self._placement
        earlier = self._whole[name] if name in self._whole else self._gathered(name)
        own = plain_data(earlier if values is None else values)
        ranks.broadcast(first := own.to(torch.float32, copy=True))
        if ranks.all_max(not torch.allclose(first, own.float(), 0, 0, equal_nan=True))[0]:
            if placement.originals[name].requires_grad:
                raise InputError(
                    f"The ranks write different values into {name}, as max_norm does to each rank's own rows. "
                    "Write all of it alike on every rank, in forward or in a hook, or train on one rank."
                )
            differing.append(name)
        return own.copy_(first)


def _loan_stamp(weight: torch.Tensor) -> int:
    """On the host it covers the values too, which numpy can write unseen."""
    if not weight.is_cpu:
        return write_count(weight)
    return write_count(weight) + xxhash.xxh3_64_intdigest(plain_data(weight).reshape(-1).view(torch.uint8).numpy().data)
