"""COCO mask AP by pycocotools, with result files and pictures."""

import contextlib
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from zerotrain.errors import require
from zerotrain.perception.datasets.coco.objects import MIN_MASK_POINTS, clip
from zerotrain.perception.datasets.coco.rle import read_counts, union
from zerotrain.perception.limits import MAX_COORDINATE
from zerotrain.perception.metrics.coco_drawing import Shape, draw_shapes
from zerotrain.perception.sample_files import OutputNames, files_of_samples, sample_file

SUMMARY_KEYS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100")
RESULT_FILE = "segm_results.json"
IMAGES_FILE = "images.json"

Prediction = dict[str, Tensor]
Record = dict[str, Any]


class MaskAP:
    """Mask AP over IoU 0.5 to 0.95 and its usual companions, as fractions.

    A prediction is one image's `labels`, `scores` and either `contours` (N, vertices, 2) or `masks` (N, H, W), in the
    original image's pixels. `batch["truth"]` holds each image's `CocoImage.to_json`. To draw, the batch also needs an
    RGB `image` from 0 to 1, whose point (x, y) shows the original's `origin + (x, y) * pixel_size`.
    """

    def __init__(self, draw_min_score: float = 0.3) -> None:
        self.draw_min_score = draw_min_score
        # Better found missing now than after the first epoch.
        require("pycocotools.mask", "coco")

    def process(self, predictions: Sequence[Prediction], batch: dict[str, Any]) -> list[Record]:
        return [_record(found, json.loads(truth)) for found, truth in zip(predictions, batch["truth"], strict=True)]

    def compute(self, records: Sequence[Record]) -> dict[str, float]:
        """A figure with no true object behind it, such as APs on large objects only, is left out."""
        # pycocotools prints as it works, and standard output may be promised to JSON.
        with contextlib.redirect_stdout(io.StringIO()):
            truths = _index(records, "truths")
            results = _index(records, "results")
            evaluation = require("pycocotools.cocoeval", "coco").COCOeval(truths, results, "segm")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return {key: float(value) for key, value in zip(SUMMARY_KEYS, evaluation.stats, strict=False) if value >= 0}

    def output_names(self, method: str, dataset: Any) -> OutputNames:
        if method == "draw":
            return files_of_samples(dataset, ".png")
        if getattr(dataset, "loose", True):
            return [RESULT_FILE, IMAGES_FILE]
        return [RESULT_FILE]

    def write(self, records: Sequence[Record], folder: Path) -> None:
        """Writes the detections in the format of COCO's evaluation server, and for loose pictures what the ids mean."""
        folder.mkdir(parents=True, exist_ok=True)
        results = [result for record in records for result in record["results"]]
        (folder / RESULT_FILE).write_text(json.dumps(results))
        if loose := [record for record in records if "categories" in record]:
            names = dict(pair for record in loose for pair in record["categories"])
            listing = {
                "info": {},
                "images": [record["image"] for record in loose],
                "categories": [{"id": category, "name": name} for category, name in sorted(names.items())],
                "annotations": [],
            }
            (folder / IMAGES_FILE).write_text(json.dumps(listing))

    def draw(self, predictions: Sequence[Prediction], batch: dict[str, Any], folder: Path) -> None:
        """Writes `<image id>.png`: true polygons dotted in white, and detections in their class's colour.

        A loose picture gives `<file name>.png`.
        """
        for index, found in enumerate(predictions):
            truth = json.loads(batch["truth"][index])
            pixels = batch["image"][index]
            left, top = batch["origin"][index].tolist()
            across, down = batch["pixel_size"][index].tolist()
            extent = (left, left + across * pixels.shape[2], top + down * pixels.shape[1], top)
            is_mask = "masks" in found
            regions = found["masks"] if is_mask else found["contours"]
            shapes = []
            for label, score, region in zip(found["labels"].tolist(), found["scores"].tolist(), regions, strict=True):
                if score >= self.draw_min_score:
                    _, name = _category(truth, label)
                    shapes.append(Shape(label, f"{name} {score:.2f}", region, is_mask))
            masks = [annotation["segmentation"] for annotation in truth["annotations"]]
            dotted = [polygon for mask in masks if isinstance(mask, list) for polygon in mask]
            image = truth["image"]
            path = folder / sample_file(image.get("file_name", f"{image['id']:012d}"), ".png")
            draw_shapes(path, pixels, extent, (image["width"], image["height"]), shapes, dotted)


def _category(truth: dict[str, Any], label: int) -> tuple[int | None, str]:
    """A label's id and name. Where nothing names the classes, they are numbered from 1."""
    if truth["categories"]:
        return tuple(truth["categories"][label])
    return label + 1, f"class {label + 1}"


def _record(found: Prediction, truth: dict[str, Any]) -> Record:
    image = truth["image"]
    if "masks" in found:
        shapes = list(found["masks"].cpu())
    else:
        shapes = found["contours"].nan_to_num().clamp(-MAX_COORDINATE, MAX_COORDINATE).flatten(1)[:, None].tolist()
    categories = [_category(truth, label) for label in found["labels"].tolist()]
    results = [
        {"image_id": image["id"], "category_id": category, "score": score, "segmentation": _encode(shape, image)}
        for (category, _), score, shape in zip(categories, found["scores"].tolist(), shapes, strict=True)
        if category is not None
    ]
    truths = [
        {**annotation, "image_id": image["id"], "segmentation": _encode(annotation["segmentation"], image)}
        for annotation in truth["annotations"]
    ]
    record = {"image": image, "truths": truths, "results": results}
    if "file_name" in image:
        record["categories"] = truth["categories"] or categories
    return record


def _encode(shape: Tensor | list[list[float]] | dict[str, Any], image: dict[str, int]) -> dict[str, Any]:
    """A mask, polygons or either form of RLE as a compressed RLE that JSON can hold."""
    masks = require("pycocotools.mask", "coco")
    height = image["height"]
    width = image["width"]
    if isinstance(shape, Tensor):
        rle = masks.encode(np.asfortranarray(shape.numpy(), dtype=np.uint8))
    elif isinstance(shape, list):
        rle = _filled(shape, height, width)
    elif isinstance(shape["counts"], list):
        rle = masks.frPyObjects(shape, height, width)
    else:
        return shape
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def _filled(polygons: list[list[float]], height: int, width: int) -> dict[str, Any]:
    masks = require("pycocotools.mask", "coco")
    near = [_near_part(np.reshape(polygon, (-1, 2)), max(height, width)) for polygon in polygons]
    flat = [polygon.ravel().tolist() for polygon in near if len(polygon) >= MIN_MASK_POINTS]
    parts = masks.frPyObjects(flat, height, width) if flat else []
    if len(parts) == 1:
        return parts[0]
    # pycocotools' own merge takes four bytes for each pixel, and time by the square of the parts.
    counts = [read_counts(part | {"counts": part["counts"].decode()}, height, width) for part in parts]
    return masks.frPyObjects({"size": [height, width], "counts": union(counts, height * width)}, height, width)


def _near_part(polygon: np.ndarray, side: int) -> np.ndarray:
    """pycocotools walks every edge pixel by pixel, so a polygon is cut where it is over a `side` from the picture."""
    if -side <= polygon.min() and polygon.max() <= 2 * side:
        return polygon
    return clip(polygon + side, 3 * side, 3 * side) - side


def _index(records: Sequence[Record], kind: str) -> Any:
    """A pycocotools index of the records' truths or results. Its own `loadRes` fails when nothing was detected."""
    mask_area = require("pycocotools.mask", "coco").area
    entries = [entry for record in records for entry in record[kind]]
    index = require("pycocotools.coco", "coco").COCO()
    index.dataset = {
        "images": [record["image"] for record in records],
        "categories": [{"id": category} for category in {entry["category_id"] for entry in entries}],
        # pycocotools takes the id 0 for "no match".
        "annotations": [
            {**entry, "id": number, "area": entry.get("area") or float(mask_area(entry["segmentation"]))}
            for number, entry in enumerate(entries, start=1)
        ],
    }
    index.createIndex()
    return index
