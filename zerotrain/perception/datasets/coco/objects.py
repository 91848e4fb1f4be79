"""A COCO image and its annotations: their masks for scoring, and their outlines for training."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zerotrain.perception.datasets.coco.rle import read_counts, trace, union
from zerotrain.perception.limits import MAX_COORDINATE, MAX_OUTLINE, MAX_PIXELS

MIN_MASK_POINTS = 3
MIN_OUTLINE_POINTS = 4


@dataclass(frozen=True, slots=True)
class CocoObject:
    """`mask` is a run-length encoding or polygons. `outlines` are the parts fit to train on. Polygons are (N, 2)."""

    category_id: int
    crowd: bool
    area: float | None
    mask: dict[str, Any] | list[np.ndarray]
    outlines: list[np.ndarray]

    def to_annotation(self) -> dict[str, Any]:
        """The object in COCO's own terms."""
        mask = self.mask if isinstance(self.mask, dict) else [polygon.ravel().tolist() for polygon in self.mask]
        return {"category_id": self.category_id, "iscrowd": int(self.crowd), "area": self.area, "segmentation": mask}


@dataclass(frozen=True, slots=True)
class CocoImage:
    id: int
    file_name: str
    height: int
    width: int
    objects: list[CocoObject]

    def to_json(self, categories: Mapping[int, str] | Sequence[tuple[int | None, str]], loose: bool = False) -> str:
        """The image's ground truth, as `MaskAP` takes it. A label is a position in `categories`.

        The id None stands for a class that the image's file lacks. A `loose` image is in no file, and gives its name.
        """
        name = {"file_name": self.file_name} if loose else {}
        return json.dumps(
            {
                "image": {"id": self.id, **name, "height": self.height, "width": self.width},
                "categories": list(categories.items() if isinstance(categories, Mapping) else categories),
                "annotations": [item.to_annotation() for item in self.objects],
            }
        )


class ObjectCounts(NamedTuple):
    """By category id: the objects that are scored, those of them that have an outline to train on, and the crowds."""

    scored: Counter[int]
    outlined: Counter[int]
    crowds: Counter[int]

    @classmethod
    def of(cls, images: Iterable[CocoImage]) -> "ObjectCounts":
        counts = cls(Counter(), Counter(), Counter())
        for image in images:
            for item in image.objects:
                if item.crowd:
                    counts.crowds[item.category_id] += 1
                else:
                    counts.scored[item.category_id] += 1
                counts.outlined[item.category_id] += bool(item.outlines)
        return counts


def signed_area(polygon: np.ndarray) -> float:
    """A polygon's area, positive if it turns from +x towards +y."""
    x, y = (polygon - polygon[:1]).T
    return float(x[:-1] @ y[1:] - y[:-1] @ x[1:]) / 2


def clip(polygon: np.ndarray, width: int, height: int) -> np.ndarray:
    """The part of a polygon that lies on the canvas (Sutherland-Hodgman). It may have no points."""
    for axis, sign, limit in ((0, 1, 0), (0, -1, width), (1, 1, 0), (1, -1, height)):
        depth = sign * (polygon[:, axis] - limit)
        inside = depth >= 0
        if inside.all():
            continue
        crosses = inside != np.roll(inside, -1)
        share = depth / np.where(crosses, depth - np.roll(depth, -1), 1)
        crossings = polygon + share[:, None] * (np.roll(polygon, -1, axis=0) - polygon)
        polygon = np.stack([polygon, crossings], axis=1)[np.stack([inside, crosses], axis=1)]
    return polygon


def pack_polygons(entry: dict[str, Any]) -> dict[str, Any]:
    """A JSON hook that makes arrays of polygons as they are read. As Python floats, COCO's would take gigabytes."""
    if isinstance(entry.get("segmentation"), list):
        with suppress(TypeError, ValueError, OverflowError):  # `parse_object` reports these, and can say where.
            arrays = [np.array(numbers, dtype=np.float64) for numbers in entry["segmentation"]]
            entry["segmentation"] = [array for array in arrays if array.size]
    return entry


def parse_object(annotation: dict[str, Any], height: int, width: int, left_out: Counter[str]) -> CocoObject | None:
    """None if the annotation has no mask. Counts what cannot train in `left_out`; raises ValueError if malformed."""
    segmentation = annotation.get("segmentation")
    crowd = annotation.get("iscrowd")
    area = annotation.get("area")
    if crowd not in (None, 0, 1):
        raise ValueError(f"iscrowd must be 0 or 1, not {crowd!r}")
    if not segmentation:
        left_out["empty segmentations"] += 1
        return None

    mask: dict[str, Any] | list[np.ndarray]
    rles = [segmentation] if isinstance(segmentation, dict) else segmentation
    if all(isinstance(part, dict) for part in rles):
        given = [read_counts(part, height, width) for part in rles]
        counts = union(given, height * width)
        if len(counts) == 1:
            left_out["empty segmentations"] += 1
            return None
        # The compressed form takes less room in the cache.
        is_kept = isinstance(rles[0]["counts"], str) and np.array_equal(given[0], counts)
        mask = {"size": [height, width], "counts": rles[0]["counts"] if is_kept else counts.tolist()}
        parts = [] if crowd else trace(counts, height, width)
    else:
        parts = [_polygon(numbers) for numbers in segmentation]
        mask = [part for part in parts if len(part) >= MIN_MASK_POINTS]
        _check_outline(mask)

    outlines = []
    if crowd:
        left_out["crowds"] += 1
    else:
        for part in parts:
            if len(part) < MIN_OUTLINE_POINTS:
                left_out[f"polygons of under {MIN_OUTLINE_POINTS} points"] += 1
            elif signed_area(part) == 0:
                left_out["polygons with no area"] += 1
            else:
                outlines.append(part)
    if not mask:
        return None
    return CocoObject(int(annotation["category_id"]), bool(crowd), _area(area), mask, outlines)


def _area(given: Any) -> float | None:
    """None has it measured. COCO's scoring would silently ignore an object whose area is negative or vast."""
    if given is None:
        return None
    area = float(given)
    return area if 0 <= area <= MAX_PIXELS else None


def _polygon(numbers: Any) -> np.ndarray:
    values = np.asarray(numbers, dtype=np.float64)
    if values.ndim != 1 or len(values) % 2 or not (np.abs(values) < MAX_COORDINATE).all():
        raise ValueError(
            "a segmentation must be a list of polygons, each a list of pixels x1, y1, x2, y2, ... within the limit of "
            f"{MAX_COORDINATE:,}"
        )
    return values.reshape(-1, 2)


def _check_outline(polygons: Sequence[np.ndarray]) -> None:
    """pycocotools walks each edge pixel by pixel, along its longer axis."""
    length = 0.0
    for polygon in polygons:
        edges = polygon - polygon[np.arange(-1, len(polygon) - 1)]
        length += (np.abs(edges).max(axis=1) + 1).sum()
    if length > MAX_OUTLINE:
        raise ValueError(f"its polygons are {length:,.0f} pixels long, and the limit is {MAX_OUTLINE:,}")
