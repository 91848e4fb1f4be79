"""Label and result files that hold boxes in the lidar's frame, as those of OpenPCDet's custom data sets do."""

import math
from pathlib import Path

import numpy as np

from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti.labels import SMALLEST_SIDE, Objects, object_lines, write_results
from zerotrain.perception.sample_files import sample_file

_FIELDS = "x, y and z of the centre, length, width, height, heading in radians, class"
# Tools count headings from -pi or from 0, and some add a turn.
_LARGEST_HEADING = 4 * math.pi


def read_boxes(path: Path, scored: bool = False) -> Objects:
    """Read a label file, or with `scored` a result file, in which the score may not be left out."""
    if scored:
        layout = f"9 fields per object, between spaces: {_FIELDS}, score"
        field_counts = [9]
    else:
        layout = f"8 fields per object, between spaces: {_FIELDS}"
        field_counts = [8, 9]
    names = []
    rows = []
    for line in object_lines(path, layout, scored):
        if len(line.fields) not in field_counts:
            raise line.error(f"it has {len(line.fields)} fields")
        values = [line.number_in(field) for field in line.fields[:7] + line.fields[8:]]
        if not scored and min(values[3:6]) < SMALLEST_SIDE:
            raise line.error("a length, width or height is not positive")
        if abs(values[6]) > _LARGEST_HEADING:
            raise line.error(f"the heading {line.fields[6]} seems to be in degrees")
        names.append(line.fields[7])
        rows.append(values if scored else [*values[:7], 0.0])
    table = np.reshape(rows, (-1, 8))
    return Objects.from_boxes(table[:, :7], names, table[:, 7])


def write_boxes(objects: Objects, path: Path) -> None:
    """Write a result file, whose lines are those of a label file with a score after them."""
    lines = []
    for box, name, score in zip(objects.upright_boxes, objects.names, objects.scores, strict=True):
        numbers = " ".join(f"{value:.4f}" for value in box)
        lines.append(f"{numbers} {name} {score:.8g}\n")
    path.write_text("".join(lines), encoding="utf-8")


def write_frame(objects: Objects, folder: Path, frame_id: str, has_camera: bool) -> None:
    """Write a frame's results in KITTI's format, or in this one if it has no camera."""
    for name in set(objects.names.tolist()):
        # KITTI's lines begin with the class, and one that begins with # is a comment.
        if name.split() != [name] or (has_camera and name.startswith("#")):
            raise InputError(f"The class {name!r} cannot stand in a line of a result file. Rename it to a plain word.")
    path = folder / sample_file(frame_id, ".txt")
    path.parent.mkdir(parents=True, exist_ok=True)
    if has_camera:
        write_results(objects, path)
    else:
        write_boxes(objects, path)
