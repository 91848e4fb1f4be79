"""Opens a COCO instances file by way of the cache, so that it is parsed only once.

The parsed images lie in one mapped file. Python objects would not stay shared, since to read one is to write to it.
"""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from zerotrain.errors import InputError
from zerotrain.perception.datasets.coco.objects import CocoImage, CocoObject, ObjectCounts
from zerotrain.perception.datasets.coco.parsing import check_present, parse_instances, reading
from zerotrain.utils.cache import built_and_checked, cache_dir, stamps
from zerotrain.utils.malloc import give_back_freed_pages

log = logging.getLogger(__name__)

# Raise it when parsing gives another result, or the packed file gets another layout.
_CACHE_VERSION = 3


def _write_packed(path: Path, categories: dict[int, str], images: Sequence[CocoImage], summary: str) -> None:
    records = bytearray()
    starts = [0]
    for image in images:
        records += _pack(image)
        starts.append(len(records))
    file_names = [image.file_name for image in images]
    overview = json.dumps([list(categories.items()), file_names, summary]).encode()
    counts = json.dumps([list(part.items()) for part in ObjectCounts.of(images)]).encode()
    arrays: dict[str, np.ndarray] = {
        "overview": np.frombuffer(overview, np.uint8),
        "tally": np.frombuffer(counts, np.uint8),
        "records": np.frombuffer(records, np.uint8),
        "starts": np.array(starts, np.int64),
    }
    path.write_bytes(save(arrays))


class PackedImages(Sequence[CocoImage]):
    def __init__(self, path: Path) -> None:
        self.path = path
        # As torch tensors they are views of the mapped file. As numpy arrays they would be copies.
        with safe_open(path, "pt") as file:
            self._overview = file.get_tensor("overview").numpy()
            self._counts = file.get_tensor("tally").numpy()
            self._records = file.get_tensor("records").numpy()
            self._starts = file.get_tensor("starts").numpy()

    def overview(self) -> tuple[dict[int, str], list[str], str]:
        """The categories, the images' file names, and the summary."""
        categories, file_names, summary = json.loads(self._overview.tobytes())
        return dict(categories), file_names, summary

    def object_counts(self) -> ObjectCounts:
        parts = json.loads(self._counts.tobytes())
        return ObjectCounts(*(Counter(dict(part)) for part in parts))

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
    # The letter before the points is numpy's code for their type.
    if (hundredths / 100).tobytes() == points.tobytes():
        return line + b"\nH" + hundredths.tobytes()
    return line + b"\nd" + points.tobytes()


def _unpack(record: bytes) -> CocoImage:
    line, _, rest = record.partition(b"\n")
    image_id, file_name, height, width, objects = json.loads(line)
    stored = np.frombuffer(rest[1:], chr(rest[0])).reshape(-1, 2)
    points = stored / 100 if stored.dtype == np.uint16 else stored.copy()

    def polygons(ranges: list[list[int]]) -> list[np.ndarray]:
        return [points[start:stop] for start, stop in ranges]

    items = []
    for category, crowd, area, stored_mask, outlines in objects:
        mask = stored_mask if isinstance(stored_mask, dict) else polygons(stored_mask)
        items.append(CocoObject(category, crowd, area, mask, polygons(outlines)))
    return CocoImage(image_id, file_name, height, width, items)


def open_instances(
    file: Path, folder: Path, image_ids: Sequence[int] | None = None, crowds_as_objects: bool = False
) -> tuple[dict[int, str], PackedImages, str]:
    """The category names by rising id, the images, and a summary of what cannot be trained on.

    The images are all of the file's, or those of `image_ids`, and must be in `folder`. They stay in a file that all
    processes share, and each access gives a new copy of one.
    """

    def build(path: Path) -> None:
        log.info("Reading %s, once, into %s", file, path.parent)
        _write_packed(path, *parse_instances(file, folder, image_ids, crowds_as_objects))
        # glibc would keep the freed polygons' pages, half a gigabyte for train2017, until the run ends.
        give_back_freed_pages()

    with reading(file):
        chosen = None if image_ids is None else list(image_ids)
        # The pictures give the sizes that the file leaves out.
        identity = _CACHE_VERSION, stamps([file]), str(folder.resolve()), chosen, crowds_as_objects
    try:
        images = PackedImages(built_and_checked("coco", identity, ".safetensors", build))
    except OSError as error:
        raise InputError(
            f"Cannot keep the annotations of {file} in {cache_dir('coco')}: {error.strerror or error}. "
            "Make room, or set ZEROTRAIN_CACHE to a writable folder."
        ) from None
    categories, file_names, summary = images.overview()
    check_present(file, folder, file_names)
    return categories, images, summary
