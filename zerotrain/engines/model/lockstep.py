"""Keeps all ranks on one sequence of collective calls, though their data take different paths through the model."""

from collections.abc import Callable

import torch

from zerotrain.runtime import ranks

END = 2**62


class Lockstep:
    """Before a call that communicates, ranks say which they want. The others then make that call with no data.

    Each such call takes `token` and replaces it. The chain ends in the loss, so the backward pass repeats the
    sequence in reverse on every rank, even where a rank's loss does not depend on the call.
    """

    def __init__(self) -> None:
        self.stand_ins: list[Callable[[], None]] = []
        self.token = torch.zeros(())
        self.running = False
        self.training = False
        self.passes = 0

    def register(self, stand_in: Callable[[], None]) -> int:
        """Add a kind of call, and return its number. `stand_in` makes it on a rank that has no use for it."""
        self.stand_ins.append(stand_in)
        return len(self.stand_ins) - 1

    def meet(self, call: int) -> None:
        """Return once it is the turn of `call`. END waits until no rank wants another call in this scope."""
        while self.stand_ins and ranks.size() > 1:
            chosen = -ranks.largest(-call)[0]
            if chosen == call:
                return
            self.stand_ins[chosen]()
