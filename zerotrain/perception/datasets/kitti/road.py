"""The road's plane, from a scan alone."""

import numpy as np

_CELL = 1.0
# Farther out, the ground is sparse and no longer flat.
_REACH = 40.0
_TRIES = 200
_STEEPEST = 0.15
_THICKNESS = 0.1


def fit_road(points: np.ndarray) -> np.ndarray | None:
    """(a, b, c) of the nearly level plane z = a x + b y + c that most of the ground lies on, or None if there is none.

    The ground is the lowest point of each square metre. Planes through three of those are tried at random.
    """
    near = points[np.hypot(points[:, 0], points[:, 1]) < _REACH, :3].astype(np.float64)
    near = near[np.argsort(near[:, 2], kind="stable")]
    cells = np.floor((near[:, :2] + _REACH) / _CELL)
    ground = near[np.unique(cells @ [2 * _REACH / _CELL, 1], return_index=True)[1]]
    if len(ground) < 3:
        return None
    places = np.column_stack([ground[:, :2], np.ones(len(ground))])
    heights = ground[:, 2]
    triples = np.random.default_rng(0).integers(len(ground), size=(_TRIES, 3))
    planes = (np.linalg.pinv(places[triples]) @ heights[triples, None])[..., 0]
    planes = planes[np.hypot(planes[:, 0], planes[:, 1]) < _STEEPEST]
    on_plane = np.abs(planes @ places.T - heights) < _THICKNESS
    if not on_plane.any():
        return None
    best = on_plane[on_plane.sum(axis=1).argmax()]
    return np.linalg.lstsq(places[best], heights[best], rcond=None)[0]
