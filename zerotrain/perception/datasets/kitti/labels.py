"""KITTI's label and result files, which describe objects as the left colour camera sees them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti.text import Line, read_lines
from zerotrain.perception.limits import BOX_FILE, MAX_DETECTIONS, MAX_LABELS, MAX_TYPE_NAME

DONT_CARE = "DontCare"
TYPES = ("Car", "Pedestrian", "Cyclist", "Van", "Truck", "Person_sitting", "Tram", "Misc", DONT_CARE)
# In metres. A smaller side may round to 0, whose logarithm is a box's target.
SMALLEST_SIDE = 1e-9
_SPELLING = {name.lower(): name for name in TYPES}
_FIELDS = "type, truncation, occlusion, alpha, 2D box (4), height, width, length, x, y, z, rotation"


@dataclass
class Objects:
    """One row per line of the file."""

    names: np.ndarray
    values: np.ndarray
    """(N, 15): the numbers in the file's order. The last is the score, which is 0 for a label."""

    @classmethod
    def of(cls, names: Sequence[str] | np.ndarray, values: Sequence[Sequence[float]] | np.ndarray) -> "Objects":
        return cls(np.array(names, dtype=str), np.array(values, dtype=np.float64).reshape(-1, 15))

    @classmethod
    def from_boxes(cls, boxes: np.ndarray, names: Sequence[str] | np.ndarray, scores: np.ndarray) -> "Objects":
        """The inverse of `upright_boxes`, for a rig with no camera. The columns that describe the image are 0."""
        x, y, z, length, width, height, yaw = boxes.astype(np.float64).T
        columns = [np.zeros((len(boxes), 7)), height, width, length, -y, height / 2 - z, x, -yaw - np.pi / 2, scores]
        return cls.of(names, np.column_stack(columns))

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, rows: np.ndarray | slice) -> "Objects":
        return Objects(self.names[rows], self.values[rows])

    @property
    def truncation(self) -> np.ndarray:
        return self.values[:, 0]

    @property
    def occlusion(self) -> np.ndarray:
        return self.values[:, 1]

    @property
    def image_boxes(self) -> np.ndarray:
        """Left, top, right and bottom, in pixels."""
        return self.values[:, 3:7]

    @property
    def sizes(self) -> np.ndarray:
        """Length, width and height: the reverse of the file's order."""
        return self.values[:, 9:6:-1]

    @property
    def bottoms(self) -> np.ndarray:
        """The centre of the bottom face, with x right, y down and z ahead."""
        return self.values[:, 10:13]

    @property
    def yaws(self) -> np.ndarray:
        """The heading about the upward axis, from straight ahead."""
        return -self.values[:, 13] - np.pi / 2

    @property
    def scores(self) -> np.ndarray:
        return self.values[:, 14]

    @property
    def upright_boxes(self) -> np.ndarray:
        """The boxes (N, 7) about the camera, with its axes renamed to ahead, left and up."""
        right, down, ahead = self.bottoms.T
        return np.column_stack([ahead, -right, self.sizes[:, 2] / 2 - down, self.sizes, self.yaws])

    @property
    def undrawn(self) -> np.ndarray:
        """A mask of the objects whose 2D box was left without an area, as tools that label only scans leave it."""
        return (self.image_boxes[:, 2:] == self.image_boxes[:, :2]).all(axis=1)

    @property
    def beyond_hard(self) -> np.ndarray:
        """A mask of the objects that are too small, cut off or hidden in the image to have a difficulty."""
        small = (self.image_boxes[:, 3] - self.image_boxes[:, 1] + 1 < 25) & ~self.undrawn
        return small | (self.truncation > 0.5) | (self.occlusion > 2)


def class_indices(names: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Each name's index in `classes`, or -1. Like the official evaluator, it pays no regard to case."""
    indices = {name.lower(): index for index, name in enumerate(classes)}
    return np.array([indices.get(name.lower(), -1) for name in names.tolist()], dtype=np.int64)


def object_lines(path: Path, layout: str, scored: bool) -> Iterator[Line]:
    """The lines of a label file, or with `scored` of a result file, of which each describes an object."""
    most = MAX_DETECTIONS if scored else MAX_LABELS
    for count, line in enumerate(read_lines(path, layout, BOX_FILE), start=1):
        if count > most:
            raise InputError(f"{path} has more than {most:,} objects, which is the limit for one frame.")
        if max(map(len, line.fields)) > MAX_TYPE_NAME:
            raise line.error(f"a field is past the limit of {MAX_TYPE_NAME} characters")
        yield line


def read_objects(path: Path, scored: bool = False) -> Objects:
    """Read a label file, or with `scored` a result file, in which the score may not be left out."""
    if scored:
        layout = f"16 fields per object, between spaces: {_FIELDS}, score"
    else:
        layout = f"15 fields per object, between spaces: {_FIELDS}"
    names = []
    rows = []
    for line in object_lines(path, layout, scored):
        values = line.numbers(start=1, counts=[15] if scored else [14, 15])
        names.append(_SPELLING.get(line.fields[0].lower(), line.fields[0]))
        if not scored and names[-1] != DONT_CARE and min(values[7:10]) < SMALLEST_SIDE:
            raise line.error("a height, width or length is not positive")
        rows.append(values if scored else [*values[:14], 0.0])
    return Objects.of(names, rows)


def write_results(objects: Objects, path: Path) -> None:
    """Write a result file. Truncation and occlusion are -1, as the benchmark asks."""
    lines = []
    for name, row in zip(objects.names, objects.values, strict=True):
        numbers = " ".join(f"{value:.4f}" for value in row[2:14])
        lines.append(f"{name} -1 -1 {numbers} {row[14]:.8g}\n")
    path.write_text("".join(lines), encoding="utf-8")
