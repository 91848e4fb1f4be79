"""The benchmark's greedy matching, compiled. Each function takes all frames' labels and detections, laid end to end."""

from typing import NamedTuple

import numba
import numpy as np

COUNTS = 0
IGNORED = 1
OTHER = -1
"""An object's role. An ignored one may be matched, but the match is neither right nor wrong."""


class Pairs(NamedTuple):
    """The labels and detections that overlap. Label i has the pairs from `starts[i]` up to `starts[i + 1]`."""

    starts: np.ndarray
    detections: np.ndarray
    overlaps: np.ndarray

    def above(self, least: float) -> "Pairs":
        kept = np.flatnonzero(self.overlaps > least)
        return Pairs(np.searchsorted(kept, self.starts), self.detections[kept], self.overlaps[kept])


@numba.njit(cache=True)
def matched_scores(close: Pairs, label_roles: np.ndarray, roles: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The scores of the true positives, when each label in turn takes the best-scored detection that is close."""
    taken = roles == OTHER
    found = np.zeros(len(roles), dtype=np.bool_)
    for label in np.flatnonzero(label_roles != OTHER):
        best = -1
        for i in close.detections[close.starts[label] : close.starts[label + 1]]:
            if not taken[i] and (best < 0 or scores[i] > scores[best]):
                best = i
        if best >= 0:
            taken[best] = True
            found[best] = label_roles[label] == COUNTS and roles[best] == COUNTS
    return scores[found]


@numba.njit(cache=True)
def count_hits(close: Pairs, label_roles: np.ndarray, free: np.ndarray) -> int:
    """The number of true positives, when each label in turn takes the free detection that overlaps it most.

    The detections that are taken are cleared in `free`.
    """
    hits = 0
    for label in np.flatnonzero(label_roles != OTHER):
        best = -1
        for pair in range(close.starts[label], close.starts[label + 1]):
            if free[close.detections[pair]] and (best < 0 or close.overlaps[pair] > close.overlaps[best]):
                best = pair
        if best >= 0:
            free[close.detections[best]] = False
            hits += label_roles[label] == COUNTS
    return hits
