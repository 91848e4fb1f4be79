"""Lidar scans stored as bare float32 rows that start with x, y, z and intensity."""

import functools
import logging
from pathlib import Path

import numpy as np

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import check_file
from zerotrain.perception.limits import MAX_NUMBER, SCAN

log = logging.getLogger(__name__)

_INTENSITY = 3
_POINT_BYTES = 16
# A turn or two of the sensor, so that coordinates of both signs are among them.
_HEAD_ROWS = 4096


def read_scan(path: Path, columns: int) -> np.ndarray:
    """The scan as a float32 array of shape (points, columns)."""
    return _read(path, columns, max_rows=None)


def check_scan(path: Path, columns: int) -> None:
    """Raise what `read_scan` would, from the file's size and first rows alone."""
    _read(path, columns, max_rows=_HEAD_ROWS)


def check_unpacked(points: int, row_bytes: int, path: Path) -> None:
    """Refuse a header whose points would pass the limit, as they are stored or as four float32 values each."""
    SCAN.check(points * max(row_bytes, _POINT_BYTES), f"What the header of {path} describes")


def is_measured(points: np.ndarray) -> np.ndarray:
    """A mask of the points that the lidar really saw. Drivers mark the others with NaN, infinity or a vast number."""
    usable = np.isfinite(points)
    # Further columns may hold a time in nanoseconds.
    usable[:, : _INTENSITY + 1] = np.abs(points[:, : _INTENSITY + 1]) <= MAX_NUMBER
    if usable.all():
        return np.ones(len(points), dtype=bool)
    return usable.all(axis=1)


def finite_rows(points: np.ndarray, path: Path) -> np.ndarray:
    """As `is_measured`, but the count of the other points is logged, once per file."""
    keep = is_measured(points)
    if not keep.all():
        _report_dropped(path, int((~keep).sum()), len(keep))
    return keep


@functools.cache
def _report_dropped(path: Path, dropped: int, total: int) -> None:
    log.warning(
        "%s: dropped %d of %d points that hold NaN, infinity or a value past %g", path, dropped, total, MAX_NUMBER
    )


def _read(path: Path, columns: int, max_rows: int | None) -> np.ndarray:
    row_bytes = 4 * columns
    layout = f"Expected {columns} float32 values ({row_bytes} bytes) per point, starting with x, y, z and intensity."
    try:
        size = check_file(path, SCAN)
        values = np.fromfile(path, dtype="<f4", count=-1 if max_rows is None else max_rows * columns)
    except OSError as error:
        raise InputError(f"Cannot read the scan {path}: {error.strerror}. {layout} Check the data root.") from None
    if size == 0:
        raise InputError(f"The scan {path} is empty. {layout} Download it again.")
    if size % row_bytes:
        raise InputError(
            f"The scan {path} is cut short or has another number of columns: its {size} bytes are not a whole "
            f"number of points. {layout} Download it again, or convert it."
        )
    points = values.reshape(-1, columns)
    # The file has no header. Read at the wrong width, coordinates slide into the intensity column, and show by sign.
    if columns > _INTENSITY and np.mean(points[:, _INTENSITY] < 0) > 0.02:
        raise InputError(
            f"The scan {path} does not seem to have {columns} columns of float32: read that way, many of its "
            f"intensities are negative. {layout} Convert it, or use the reader of its own data set."
        )
    return points
