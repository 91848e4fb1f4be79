"""COCO mask AP by pycocotools, with result files and pictures."""

import contextlib
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor

from zerotrain.errors import require
from zerotrain.perception.datasets.coco import MAX_COORDINATE

SUMMARY_KEYS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100")
RESULT_FILE = "segm_results.json"
FIGURE_INCHES = 6.4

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
            truths, results = _index(records, "truths"), _index(records, "results")
            evaluation = require("pycocotools.cocoeval", "coco").COCOeval(truths, results, "segm")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return {key: float(value) for key, value in zip(SUMMARY_KEYS, evaluation.stats, strict=False) if value >= 0}

    def write(self, records: Sequence[Record], folder: Path) -> None:
        """Writes the detections in the format of COCO's evaluation server."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / RESULT_FILE).write_text(json.dumps([result for record in records for result in record["results"]]))

    def draw(self, predictions: Sequence[Prediction], batch: dict[str, Any], folder: Path) -> None:
        """Writes `<image id>.png`: true polygons dotted in white, and detections in their class's colour."""
        folder.mkdir(parents=True, exist_ok=True)
        for index, found in enumerate(predictions):
            truth = json.loads(batch["truth"][index])
            pixels = batch["image"][index].permute(1, 2, 0).clamp(0, 1).cpu().numpy()
            (left, top), (across, down) = batch["origin"][index].tolist(), batch["pixel_size"][index].tolist()
            extent = (left, left + across * pixels.shape[1], top + down * pixels.shape[0], top)
            figure = _figure(pixels, extent, truth, found, self.draw_min_score)
            figure.savefig(folder / f"{truth['image']['id']:012d}.png", dpi=100)


def _record(found: Prediction, truth: dict[str, Any]) -> Record:
    image = truth["image"]
    if "masks" in found:
        shapes = list(found["masks"].cpu())
    else:
        shapes = found["contours"].nan_to_num().clamp(-MAX_COORDINATE, MAX_COORDINATE).flatten(1)[:, None].tolist()
    results = [
        {
            "image_id": image["id"],
            "category_id": truth["categories"][label][0],
            "score": score,
            "segmentation": _encode(shape, image),
        }
        for label, score, shape in zip(found["labels"].tolist(), found["scores"].tolist(), shapes, strict=True)
    ]
    truths = [
        {**annotation, "image_id": image["id"], "segmentation": _encode(annotation["segmentation"], image)}
        for annotation in truth["annotations"]
    ]
    return {"image": image, "truths": truths, "results": results}


def _encode(shape: Tensor | list[list[float]] | dict[str, Any], image: dict[str, int]) -> dict[str, Any]:
    """A mask, polygons or either form of RLE as a compressed RLE that JSON can hold."""
    masks = require("pycocotools.mask", "coco")
    height, width = image["height"], image["width"]
    if isinstance(shape, Tensor):
        rle = masks.encode(np.asfortranarray(shape.numpy(), dtype=np.uint8))
    elif isinstance(shape, list):
        rle = masks.merge(masks.frPyObjects(shape, height, width))
    elif isinstance(shape["counts"], list):
        rle = masks.frPyObjects(shape, height, width)
    else:
        return shape
    return {"size": rle["size"], "counts": rle["counts"].decode()}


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


def _figure(
    pixels: np.ndarray,
    extent: tuple[float, float, float, float],
    truth: dict[str, Any],
    found: Prediction,
    min_score: float,
) -> Figure:
    height, width = truth["image"]["height"], truth["image"]["width"]
    figure = Figure(figsize=(FIGURE_INCHES * width / max(height, width), FIGURE_INCHES * height / max(height, width)))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(pixels, extent=extent)
    for annotation in truth["annotations"]:
        if isinstance(annotation["segmentation"], list):
            for polygon in annotation["segmentation"]:
                axes.fill(polygon[::2], polygon[1::2], fill=False, edgecolor="white", linestyle=":")
    for index, (label, score) in enumerate(zip(found["labels"].tolist(), found["scores"].tolist(), strict=True)):
        if score < min_score:
            continue
        colour = colormaps["tab10"](label % 10)
        if "masks" in found:
            mask = found["masks"][index].cpu().numpy()
            axes.contour(mask, levels=[0.5], colors=[colour], linewidths=2, origin="lower")
            y, x = mask.nonzero()
        else:
            x, y = found["contours"][index].cpu().numpy().T
            axes.fill(x, y, fill=False, edgecolor=colour, linewidth=2)
        if len(x):
            caption = f"{truth['categories'][label][1]} {score:.2f}"
            box = {"facecolor": colour, "linewidth": 0, "pad": 1}
            axes.text(x.mean(), y.mean(), caption, color="white", size=9, ha="center", bbox=box, parse_math=False)
    axes.set(xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    return figure
