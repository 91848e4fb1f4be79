"""What one rank may need of all the others, when the user's code asks for it. They serve it as they come to meet."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from zerotrain.engine.gating.gates import outside_inference_mode
from zerotrain.engine.gating.lockstep import NEXT_BATCH, Lockstep
from zerotrain.errors import InputError
from zerotrain.runtime.mesh.mesh import RankGroup

_INDICES = 2**32


class Wish(enum.IntEnum):
    """The highest goes first. A training pass comes last, since it stays open."""

    NOTHING = 0
    TRAINING_PASS = enum.auto()
    INFERENCE_PASS = enum.auto()
    OPTIMIZER_STATE = enum.auto()
    # Which parameters have a gradient.
    GRADIENT_NAMES = enum.auto()
    GRADIENT_NORMS = enum.auto()
    GRADIENT = enum.auto()
    WEIGHT = enum.auto()


class Vote(NamedTuple):
    wish: Wish
    # Which parameter, or which norm.
    index_asked: int
    any_wrote: bool
    # Whether any rank is still in the user's code, and so will vote again.
    any_inside: bool


class Requests:
    def __init__(self, group: RankGroup, lockstep: Lockstep) -> None:
        self._group = group
        self._lockstep = lockstep
        # All ranks call a wish's server, with the index that was asked for.
        self.servers: dict[Wish, Callable[[int], None]] = {}
        # Ends a pass that the user's own loop has open.
        self.leave_pass: Callable[[], None] = lambda: None
        self._call_in_a_pass: int | None = None

    def serve_in_passes(self) -> None:
        """For a loop whose code runs while a pass is open. The other ranks then wait in the lockstep."""
        self._call_in_a_pass = self._lockstep.register(self._stand_in)

    def ask(self, wish: Wish, what: str, index: int = 0) -> None:
        """Another rank's wish may be served first, so ask until this one has been."""
        try:
            if self._lockstep.running and self._call_in_a_pass:
                self._lockstep.meet(self._call_in_a_pass)
            vote = _vote_of(self._group.all_max(wish * _INDICES + index, False, True))
        except RuntimeError as error:
            raise InputError(
                f"{what} needs all ranks, and the others have gone on without the engine. Do this on all ranks, or "
                "call engine.state_dict() on all of them for the weights."
            ) from error
        self._serve(vote)

    def vote_within(self, seconds: float, wish: Wish, index: int) -> Vote:
        """Where all ranks must ask. It raises RuntimeError if they do not."""
        return _vote_of(self._group.all_max_within(seconds, wish * _INDICES + index, False, True))

    def serve_next(self, wrote: bool = False, is_inside: bool = True) -> Vote:
        """Vote with no wish, and serve that of another rank."""
        vote = _vote_of(self._group.all_max(Wish.NOTHING, wrote, is_inside))
        self._serve(vote)
        return vote

    def wait_for_all(self) -> None:
        """Serve the other ranks until all have come here. An open training pass stays open."""
        lockstep = self._lockstep
        while not (lockstep.running and lockstep.training):
            self.leave_pass()
            if not self.serve_next().wish:
                return
        lockstep.meet(NEXT_BATCH)

    def _stand_in(self) -> None:
        self.serve_next()

    def _serve(self, vote: Vote) -> None:
        if vote.wish:
            with outside_inference_mode():
                self.servers[vote.wish](vote.index_asked)


def _vote_of(maxima: list[int]) -> Vote:
    number, any_wrote, any_inside = maxima
    wish, index = divmod(number, _INDICES)
    return Vote(Wish(wish), index, bool(any_wrote), bool(any_inside))
