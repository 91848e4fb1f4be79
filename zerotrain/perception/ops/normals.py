"""Surface normals of a spinning lidar's scan, from its range image."""

import numpy as np

# Holes of up to this many pixels are bridged. A 32-beam lidar fills only every third row of a 64-row image.
LONGEST_HOLE = 4
# Tangents that are nearer to parallel than this span no plane.
SMALLEST_SINE = 1e-3


def surface_normals(
    xyz: np.ndarray, rows: int = 64, columns: int = 900, top: float = 3.0, bottom: float = -25.0
) -> np.ndarray:
    """A unit normal for each of the finite points `xyz` (N, 3), facing the sensor at the origin.

    The image covers the elevations from `top` to `bottom` degrees, and points beyond go to its edge rows. The points
    of a pixel share the normal of the nearest one. It is zero where the neighbours span no plane.
    """
    xyz = xyz.astype(np.float64)
    elevation = np.degrees(np.arctan2(xyz[:, 2], np.hypot(xyz[:, 0], xyz[:, 1])))
    row = np.clip((top - elevation) / (top - bottom) * rows, 0, rows - 1).astype(np.int64)
    column = ((np.arctan2(xyz[:, 1], xyz[:, 0]) / (2 * np.pi) + 0.5) * columns).astype(np.int64) % columns
    pixel = row * columns + column

    filled, nearest = _nearest_of_pixels(pixel, np.linalg.norm(xyz, axis=1))
    # Blank rows below the image keep its top and bottom apart when it is rolled. Its sides do meet.
    image = np.full((rows + LONGEST_HOLE + 1, columns, 3), np.nan)
    image.reshape(-1, 3)[filled] = xyz[nearest]

    down = _tangents(image, axis=0)
    across = _tangents(image, axis=1)
    normals = np.cross(down, across)
    normals *= np.where((normals * image).sum(-1, keepdims=True) > 0, -1, 1)
    length = np.linalg.norm(normals, axis=-1, keepdims=True)
    longest = np.linalg.norm(down, axis=-1, keepdims=True) * np.linalg.norm(across, axis=-1, keepdims=True)
    unit = np.divide(normals, length, out=np.zeros_like(normals), where=length > SMALLEST_SINE * longest)
    return unit.reshape(-1, 3)[pixel].astype(np.float32)


def scrambled_normals(xyz: np.ndarray) -> np.ndarray:
    """What LSK3DNet's authors give their network as the normals of the finite points `xyz` (N, 3).

    They store (x, y, z, 1) for each pixel of the range image and read it back three numbers to a pixel, so most of
    these belong to no surface. They also skip holes, but only after filling those around every point.
    """
    rows = 64
    columns = 900
    top = np.radians(3)
    bottom = np.radians(-25)
    xyz = xyz.astype(np.float32)
    distance = np.linalg.norm(xyz, axis=1)
    elevation = np.arcsin((xyz[:, 2] / distance.clip(min=np.finfo(np.float32).tiny)).clip(-1, 1))
    row = np.clip((top - elevation) / (top - bottom) * rows, 0, rows - 1).astype(np.int64)
    column = np.clip((1 - np.arctan2(xyz[:, 1], xyz[:, 0]) / np.pi) / 2 * columns, 0, columns - 1).astype(np.int64)
    filled, nearest = _nearest_of_pixels(row * columns + column, distance)
    stored = np.full((rows * columns, 4), -1, np.float32)
    stored[filled, :3] = xyz[nearest]
    stored[filled, 3] = 1
    misread = stored.ravel()[: rows * columns * 3].reshape(rows, columns, 3)

    here = misread[row, column]
    below = misread[np.minimum(row + 1, rows - 1), column]
    beside = misread[row, (column + 1) % columns]
    return _unit(np.cross(_unit(below - here), _unit(beside - here)))


def _unit(vectors: np.ndarray) -> np.ndarray:
    length = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.divide(vectors, length, out=np.zeros_like(vectors), where=length > 0)


def _nearest_of_pixels(pixel: np.ndarray, distance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pixels that hold points, and the index of each one's nearest."""
    by_range = np.argsort(distance, kind="stable")
    filled, first = np.unique(pixel[by_range], return_index=True)
    return filled, by_range[first]


def _tangents(image: np.ndarray, axis: int) -> np.ndarray:
    """The step to the nearer of a pixel's two neighbours along `axis`, as the farther may lie across an edge."""
    before = _next_filled(image, axis, 1) - image
    after = _next_filled(image, axis, -1) - image
    gap_before = np.nan_to_num(np.square(before).sum(-1), nan=np.inf)
    gap_after = np.nan_to_num(np.square(after).sum(-1), nan=np.inf)
    return np.where((gap_before < gap_after)[..., None], before, after)


def _next_filled(image: np.ndarray, axis: int, direction: int) -> np.ndarray:
    found = np.roll(image, direction, axis)
    for _ in range(LONGEST_HOLE):
        found = np.where(np.isnan(found), np.roll(found, direction, axis), found)
    return found
