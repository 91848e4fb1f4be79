"""Scans in any of the formats that people keep them in, as rows of x, y, z and intensity."""

import contextlib
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import check_file
from zerotrain.perception.datasets.pcd import check_pcd, read_pcd
from zerotrain.perception.datasets.scans import check_scan, check_unpacked, finite_rows, read_scan
from zerotrain.perception.limits import SCAN

SUFFIXES = (".bin", ".npy", ".pcd")
_AXES = ("x", "y", "z")
_INTENSITIES = ("intensity", "i", "reflectivity", "reflectance")
_MOST_COLUMNS = 32


@dataclass(frozen=True)
class CloudReader:
    columns: int = 4
    """The float32 values per point of a .bin file, which does not record that number."""
    max_intensity: float = 1.0
    """Intensities are divided by this."""

    def __post_init__(self) -> None:
        if self.columns < len(_AXES) or not self.max_intensity > 0:
            raise InputError(
                f"columns={self.columns} must be 3 or more, and max_intensity={self.max_intensity} must be above 0."
            )

    def read(self, path: Path) -> np.ndarray:
        """The finite points, as float32 (N, 4). Their intensity is 0 if the file has none."""
        # What does not fit float32 becomes infinite, and is dropped with the rest.
        with _reading(path) as suffix, np.errstate(over="ignore", invalid="ignore"):
            if suffix == ".bin":
                values = read_scan(path, self.columns)
            elif suffix == ".pcd":
                values = _from_fields(read_pcd(path), path)
            else:
                values = _from_array(path)
            points = np.zeros((len(values), 4), dtype=np.float32)
            points[:, : values.shape[1]] = values[:, :4]
            points[:, 3] /= self.max_intensity
        return points.compress(finite_rows(points, path), axis=0)

    def check(self, path: Path) -> None:
        """Raise for what can be found wrong without decoding the points."""
        with _reading(path) as suffix:
            if suffix == ".bin":
                check_scan(path, self.columns)
            elif suffix == ".pcd":
                _wanted_fields(check_pcd(path), path)
            else:
                _mapped_array(path)


def files_by_name(folder: Path, suffixes: Sequence[str] = SUFFIXES) -> dict[str, Path]:
    """The folder's files of these kinds, in order, by their names less the suffix. Hidden files are left out."""
    found: dict[str, Path] = {}
    for path in sorted(folder.glob("[!.]*")):
        if path.suffix.lower() not in suffixes:
            continue
        if path.stem in found:
            raise InputError(f"{found[path.stem]} and {path.name} are both the frame {path.stem}. Keep one of them.")
        found[path.stem] = path
    return dict(sorted(found.items()))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[str]:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path} is not a scan that can be read. Expected a file that ends in {', '.join(SUFFIXES)}.")
    try:
        check_file(path, SCAN)
        yield path.suffix.lower()
    except OSError as error:
        raise InputError(f"Cannot read the scan {path}: {error.strerror}. Check the data root.") from None


def _mapped_array(path: Path) -> np.ndarray:
    layout = "Expected one array of floats as numpy.save writes it, with a row of x, y, z and intensity per point."
    try:
        with np.errstate(over="raise"):
            array = np.lib.format.open_memmap(path, mode="r")
    # The header is a Python literal, and numpy passes on whatever parsing it raises.
    except (
        ValueError,
        TypeError,
        LookupError,
        ArithmeticError,
        SyntaxError,
        RuntimeError,
        tokenize.TokenError,
    ) as error:
        raise InputError(f"Cannot read the scan {path}: {str(error).rstrip('.')}. {layout}") from None
    if array.dtype.names:
        for name in _wanted_fields(array.dtype.names, path):
            if array[name].dtype.kind not in "fiub" or array[name].size != array.size:
                raise InputError(f"The field {name} of the scan {path} holds {array.dtype[name]}, and not one number.")
    elif array.ndim != 2 or not len(_AXES) <= array.shape[1] <= _MOST_COLUMNS or array.dtype.kind != "f":
        raise InputError(f"The scan {path} holds {array.dtype} of shape {array.shape}. {layout}")
    if array.size == 0:
        raise InputError(f"The scan {path} holds no points. Remove it, or record it again.")
    check_unpacked(array.size if array.dtype.names else len(array), array.itemsize, path)
    return array


def _from_array(path: Path) -> np.ndarray:
    array = _mapped_array(path)
    if array.dtype.names:
        return _from_fields({name: array[name].ravel() for name in array.dtype.names}, path)
    return array


def _from_fields(fields: Mapping[str, np.ndarray], path: Path) -> np.ndarray:
    return np.column_stack([fields[name] for name in _wanted_fields(list(fields), path)])


def _wanted_fields(names: Sequence[str], path: Path) -> list[str]:
    spelt = {name.lower(): name for name in names}
    if not set(_AXES) <= spelt.keys():
        raise InputError(f"The scan {path} has the fields {', '.join(names)}. Expected x, y and z among them.")
    return [spelt[name] for name in (*_AXES, *_INTENSITIES) if name in spelt][:4]
