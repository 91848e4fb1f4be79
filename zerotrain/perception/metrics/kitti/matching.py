"""The benchmark's greedy matching, compiled. Each function takes all frames, laid end to end.

`starts[f]` gives where frame f begins among the labels, the detections and the flattened overlap matrices.
"""

import numba
import numpy as np

COUNTS, IGNORED, OTHER = 0, 1, -1
"""An object's role. An ignored one may be matched, but the match is neither right nor wrong."""


@numba.njit(cache=True)
def matched_scores(
    starts: np.ndarray, close: np.ndarray, label_roles: np.ndarray, roles: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    """The scores of the true positives, when each label in turn takes the best-scored detection that is close."""
    taken = roles == OTHER
    found = np.zeros(len(roles), dtype=np.bool_)
    for frame in range(len(starts) - 1):
        first, end = starts[frame, 1], starts[frame + 1, 1]
        for label in range(starts[frame, 0], starts[frame + 1, 0]):
            if label_roles[label] == OTHER:
                continue
            row = starts[frame, 2] + (label - starts[frame, 0]) * (end - first) - first
            best = -1
            for i in range(first, end):
                if not taken[i] and close[row + i] > 0 and (best < 0 or scores[i] > scores[best]):
                    best = i
            if best >= 0:
                taken[best] = True
                found[best] = label_roles[label] == COUNTS and roles[best] == COUNTS
    return scores[found]


@numba.njit(cache=True)
def count_hits(starts: np.ndarray, close: np.ndarray, label_roles: np.ndarray, free: np.ndarray) -> int:
    """The number of true positives, when each label in turn takes the free detection that overlaps it most.

    The detections that are taken are cleared in `free`.
    """
    hits = 0
    for frame in range(len(starts) - 1):
        first, end = starts[frame, 1], starts[frame + 1, 1]
        for label in range(starts[frame, 0], starts[frame + 1, 0]):
            if label_roles[label] != OTHER and end > first:
                row = starts[frame, 2] + (label - starts[frame, 0]) * (end - first) - first
                best, most = -1, 0.0
                for i in range(first, end):
                    if free[i] and close[row + i] > most:
                        best, most = i, close[row + i]
                if best >= 0:
                    free[best] = False
                    hits += label_roles[label] == COUNTS
    return hits
