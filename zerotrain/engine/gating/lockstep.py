"""Keeps all ranks on one sequence of collective calls, though their data take different paths through the model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from zerotrain.errors import InputError
from zerotrain.runtime.mesh.mesh import RankGroup

# Calls are numbered, and the lowest that any rank wants goes first: units, then exchanges, then these.
_FIRST_EXCHANGE = 2**32
# The model has returned to a loop of the user's own. Other ranks may call it more often.
RETURN = 2**61
# All ranks must come to the same one of these.
NEXT_BATCH = 2**62
END = NEXT_BATCH + 1
END_WITHOUT_BACKWARD = NEXT_BATCH + 2
_PLACES = {NEXT_BATCH: "a prepared loader", END: "engine.backward", END_WITHOUT_BACKWARD: "a step, a save or a load"}


class _Turn(NamedTuple):
    """What all ranks do next: close the open units after the first `keep`, and then make `call`."""

    call: int
    keep: int


@dataclass
class _LastPass:
    """What the last pass of one kind did, and whether the next will follow it without asking."""

    path: list[_Turn] = field(default_factory=list)
    trusted: bool = False


def _no_units(*_: object) -> None:
    raise NotImplementedError


class Lockstep:
    """Before a call that communicates, ranks vote on which it will be. The others then make that call with no data.

    Each such call takes `token` and replaces it. The chain ends in the loss, so the backward pass repeats the
    sequence in reverse on every rank, even where a rank's loss does not depend on the call.

    A path on which all ranks agreed is replayed: they open its units in turn, with no vote. A rank that needs
    something else stands in until the next vote, at the latest at the end, and asks for it there. An exchange is
    always voted on, since a rank that stood in for one could not add its data later.
    """

    def __init__(self, group: RankGroup) -> None:
        self.group = group
        self.token = torch.zeros(())
        # A pass is open. In a loop of the user's own, that loop's code may run while the model's is not inside.
        self.running = False
        self.is_inside = False
        self.training = False
        # How many ranks have each of the samples that the model was last given.
        self.copies = 1
        self.passes = 0
        # The units that this rank cannot go on without. Others stay open only until another one is wanted.
        self.needed: list[int] = []
        self.use_units()
        self._stand_ins: dict[int, Callable[[], None]] = {}
        self._opened: list[int] = []
        self._path: list[_Turn] = []
        self._script: list[_Turn] = []
        self._stood_in = False

    def use_units(
        self, open_unit: Callable[[int, int | None], None] = _no_units, close_unit: Callable[[int], None] = _no_units
    ) -> None:
        """`open_unit` is given a unit, and the next one if that is certain."""
        self._open_unit = open_unit
        self._close_unit = close_unit
        self._last_passes = {True: _LastPass(), False: _LastPass()}

    def register(self, stand_in: Callable[[], None]) -> int:
        """Add an exchange, and return its number. `stand_in` makes it on a rank that has no use for it."""
        call = _FIRST_EXCHANGE + len(self._stand_ins)
        self._stand_ins[call] = stand_in
        return call

    def begin(self, training: bool) -> None:
        last = self._last_passes[training]
        self.running = True
        self.training = training
        self.passes += 1
        self.needed = []
        self._opened = []
        self._path = []
        self._stood_in = False
        self._script = last.path if last.trusted else []

    def meet(self, call: int | None = None) -> None:
        """Return once the needed units are open, and it is the turn of `call`."""
        while (wanted := next((unit for unit in self.needed if unit not in self._opened), call)) is not None:
            turn = self._scripted() or self._vote(wanted)
            self._path.append(turn)
            self._stood_in |= turn.call != wanted
            while len(self._opened) > turn.keep:
                self._close_unit(self._opened.pop())
            if turn.call < _FIRST_EXCHANGE:
                self._opened.append(turn.call)
                upcoming = self._scripted()
                self._open_unit(turn.call, upcoming.call if upcoming else None)
            elif turn.call == call:
                return
            elif turn.call != RETURN:
                self._stand_ins[turn.call]()

    def finish(self, end: int = END) -> None:
        """Serve the other ranks until none wants another call, and close all units."""
        if not self._stand_ins and self._open_unit is _no_units:
            return
        if self._path and self._path[-1].call == end:
            return
        self.needed = []
        self.meet(end)
        before = self._last_passes[self.training].path
        is_trusted = not self._stood_in and before in ([], self._path)
        self._last_passes[self.training] = _LastPass(self._path, is_trusted)

    def _scripted(self) -> _Turn | None:
        position = len(self._path)
        is_unit = position < len(self._script) and self._script[position].call < _FIRST_EXCHANGE
        return self._script[position] if is_unit else None

    def _vote(self, wanted: int) -> _Turn:
        keep = max((i + 1 for i, unit in enumerate(self._opened) if unit in self.needed), default=0)
        negated, last, keep, stood_in = self.group.all_max(-wanted, wanted, keep, int(self._stood_in))
        call = -negated
        if NEXT_BATCH <= call < last:
            raise InputError(
                f"Some ranks have come to {_PLACES[call]}, and others to {_PLACES[last]}. All ranks must go through "
                "the same lines of the loop, so do not skip a batch or stop by a rank's own loss."
            )
        # An exchange closes no unit.
        turn = _Turn(call, len(self._opened) if call in self._stand_ins else keep)
        self._stood_in = bool(stood_in)
        position = len(self._path)
        if self._script[position : position + 1] != [turn]:
            self._script = []
        return turn
