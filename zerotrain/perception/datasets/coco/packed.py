"""Parsed images in one mapped file. Python objects would not stay shared: a worker that reads one also writes to it."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from zerotrain.perception.datasets.coco.objects import CocoImage, CocoObject, Tally


def write_packed(path: Path, categories: dict[int, str], images: Sequence[CocoImage], summary: str) -> None:
    records = bytearray()
    starts = [0]
    for image in images:
        records += _pack(image)
        starts.append(len(records))
    overview = json.dumps([list(categories.items()), [image.file_name for image in images], summary]).encode()
    arrays: dict[str, np.ndarray] = {
        "overview": np.frombuffer(overview, np.uint8),
        "tally": np.frombuffer(json.dumps([list(part.items()) for part in Tally.of(images)]).encode(), np.uint8),
        "records": np.frombuffer(records, np.uint8),
        "starts": np.array(starts, np.int64),
    }
    path.write_bytes(save(arrays))


class PackedImages(Sequence[CocoImage]):
    def __init__(self, path: Path) -> None:
        self.path = path
        # As torch tensors they are views of the mapped file. As numpy arrays they would be copies.
        with safe_open(path, "pt") as file:
            self._overview, self._tally, self._records, self._starts = (
                file.get_tensor(key).numpy() for key in ("overview", "tally", "records", "starts")
            )

    def overview(self) -> tuple[dict[int, str], list[str], str]:
        """The categories, the images' file names, and the summary."""
        categories, file_names, summary = json.loads(self._overview.tobytes())
        return dict(categories), file_names, summary

    def tally(self) -> Tally:
        return Tally(*(Counter(dict(part)) for part in json.loads(self._tally.tobytes())))

    def __len__(self) -> int:
        return len(self._starts) - 1

    @overload
    def __getitem__(self, index: int) -> CocoImage: ...

    @overload
    def __getitem__(self, index: slice) -> list[CocoImage]: ...

    def __getitem__(self, index: int | slice) -> CocoImage | list[CocoImage]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        position = range(len(self))[index]
        return _unpack(self._records[self._starts[position] : self._starts[position + 1]].tobytes())

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker maps the file too, and is not sent a copy of it.
        return PackedImages, (self.path,)


def _pack(image: CocoImage) -> bytes:
    """A line of JSON, in which each polygon is a range of points, and then the points."""
    polygons = [np.empty((0, 2))]
    # Most outlines are the mask's own polygons, and are stored once.
    ranges: dict[int, tuple[int, int]] = {}
    stop = 0

    def place(polygon: np.ndarray) -> tuple[int, int]:
        nonlocal stop
        if id(polygon) not in ranges:
            ranges[id(polygon)] = stop, stop + len(polygon)
            stop += len(polygon)
            polygons.append(polygon)
        return ranges[id(polygon)]

    objects = [(item.category_id, item.crowd, item.area, item.mask, item.outlines) for item in image.objects]
    fields = image.id, image.file_name, image.height, image.width, objects
    line = json.dumps(fields, default=place, separators=(",", ":")).encode()
    points = np.concatenate(polygons)
    # COCO's own coordinates have two decimals and end at 640, so they fit a quarter of the room.
    hundredths = (points * 100).round().clip(0, 2**16 - 1).astype(np.uint16)
    exact = (hundredths / 100).tobytes() == points.tobytes()
    return line + b"\n" + (b"H" + hundredths.tobytes() if exact else b"d" + points.tobytes())


def _unpack(record: bytes) -> CocoImage:
    line, _, rest = record.partition(b"\n")
    image_id, file_name, height, width, objects = json.loads(line)
    stored = np.frombuffer(rest[1:], chr(rest[0])).reshape(-1, 2)
    points = stored / 100 if stored.dtype == np.uint16 else stored.copy()

    def polygons(ranges: list[list[int]]) -> list[np.ndarray]:
        return [points[start:stop] for start, stop in ranges]

    items = [
        CocoObject(category, crowd, area, mask if isinstance(mask, dict) else polygons(mask), polygons(outlines))
        for category, crowd, area, mask, outlines in objects
    ]
    return CocoImage(image_id, file_name, height, width, items)
