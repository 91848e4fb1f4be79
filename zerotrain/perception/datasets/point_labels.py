"""Lidar scans with a label per point: what SemanticKITTI and nuScenes-lidarseg have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import read_bytes
from zerotrain.perception.datasets.scans import finite_rows, read_scan
from zerotrain.perception.limits import POINT_LABELS

IGNORED = 0
UNLABELLED = "unlabelled"


class ScanPaths(NamedTuple):
    """Where one labelled scan is. Its id can serve as a file name."""

    id: str
    scan: Path
    labels: Path


class ScanToLabel(NamedTuple):
    """A scan to predict on, and where its labels belong in the folder of results."""

    id: str
    scan: Path
    result: Path


@dataclass(frozen=True)
class LabelFormat:
    """How a data set stores scans and labels, and how its raw ids map to classes. Class numbers start at 1.

    With `ignored=None`, every id of no class is ignored. A result holds `result_ids` for the classes in turn, or else
    their numbers.
    """

    name: str
    columns: int
    dtype: str
    classes: Mapping[str, Sequence[int]]
    ignored: Sequence[int] | None
    result_ids: Sequence[int] | None = None

    def read(self, files: ScanPaths) -> tuple[np.ndarray, np.ndarray]:
        """The finite points as float32 (N, 4): x, y, z, intensity; and their classes as int64 (N,)."""
        points = read_scan(files.scan, self.columns)
        labels = self._to_classes(self._raw_ids(files, len(points)), files.labels)
        keep = finite_rows(points, files.scan)
        return points[keep, :4], labels[keep]

    def encode(self, labels: np.ndarray) -> bytes:
        """The content of a result file, from each point's class."""
        if self.result_ids is not None:
            labels = np.array([IGNORED, *self.result_ids])[labels]
        return labels.astype(self.dtype).tobytes()

    def _raw_ids(self, files: ScanPaths, points: int) -> np.ndarray:
        dtype = np.dtype(self.dtype)
        layout = f"A {self.name} label file holds one {dtype.name} for each point of its scan, and nothing else."
        try:
            content = read_bytes(files.labels, POINT_LABELS)
        except OSError as error:
            raise InputError(
                f"Cannot read {files.labels}: {error.strerror}. {layout} The labels are a download of their own: "
                "unpack it into the same folder as the scans."
            ) from None
        if len(content) != points * dtype.itemsize:
            raise InputError(
                f"{files.labels} has {len(content):,} bytes, but the {points:,} points of {files.scan} need "
                f"{points * dtype.itemsize:,}. {layout} A point is {self.columns} float32 values. One of the two files "
                "is cut, or has another layout: unpack both again."
            )
        # Any higher bits number the instances.
        return np.frombuffer(content, dtype).astype(np.int64) & 0xFFFF

    def _to_classes(self, raw: np.ndarray, path: Path) -> np.ndarray:
        table = np.full(2**16, IGNORED if self.ignored is None else -1)
        for number, ids in enumerate([self.ignored or (), *self.classes.values()]):
            table[list(ids)] = number
        labels = table[raw]
        if (labels < 0).any():
            raise InputError(
                f"{path} holds unknown label ids, such as {np.unique(raw[labels < 0])[:5].tolist()}. {self.name} "
                f"labels are {np.dtype(self.dtype).name} with the ids {np.flatnonzero(table >= 0).tolist()}. "
                "Use the label files as downloaded, without remapping."
            )
        return labels
