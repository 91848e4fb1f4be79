"""Departures from the plain loop that no method avoids. Each is refused, unless `train.accept` names it."""

import logging
from collections.abc import Iterable
from typing import Literal

from zerotrain.errors import InputError

log = logging.getLogger(__name__)

# docs/reference/configuration.md says what each name stands for.
Departure = Literal[
    "split_loss",
    "split_state",
    "summed_entries",
    "stream_order",
    "mmengine_settings",
    "changed_geometry",
    "leaky_validation",
]


class Refusal(InputError):
    """A departure that the user has not accepted."""


class Departures:
    """Those that one job accepts."""

    def __init__(self, accepted: Iterable[str] = ()) -> None:
        self.accepted = frozenset(accepted)
        self._said: set[str] = set()

    def require(self, name: Departure, problem: str, way_out: str) -> None:
        """Refuse the departure, or say once that it is accepted. Both texts are whole sentences."""
        if name not in self.accepted:
            raise Refusal(f'{problem} {way_out} To go on as it is, add "{name}" to train.accept.')
        if problem not in self._said:
            self._said.add(problem)
            log.warning(f'{problem} train.accept has "{name}", so the run goes on.')


_current = Departures()


def current() -> Departures:
    """Those of the job whose model and data are being built."""
    return _current


def accept(names: Iterable[str]) -> None:
    global _current
    if frozenset(names) != _current.accepted:
        _current = Departures(names)
