"""The metric as the trainer sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from zerotrain.perception.datasets.kitti.labels import Objects, write_results
from zerotrain.perception.metrics.kitti.drawing import draw_from_above
from zerotrain.perception.metrics.kitti.protocol import MIN_IOU, average_precisions
from zerotrain.perception.ops.boxes import Detections


@dataclass
class Record:
    frame_id: str
    classes: Sequence[str]
    labels: Objects
    detections: Objects


class KittiAP:
    """Scores a detector's `Detections` on batches of `Kitti` or `SyntheticKitti`, for the data set's classes.

    `draw_threshold` is the least score of a box in a picture. It does not touch the scores.
    """

    def __init__(self, draw_threshold: float = 0.2) -> None:
        self.draw_threshold = draw_threshold

    def process(self, predictions: Sequence[Detections], batch: Mapping[str, Any]) -> list[Record]:
        records = []
        for found, frame, classes in zip(predictions, batch["frame"], batch["classes"], strict=True):
            names = np.array(classes)[found.labels.cpu().numpy()]
            detections = frame.camera.objects(found.boxes.cpu().numpy(), names, found.scores.cpu().numpy())
            records.append(Record(frame.id, classes, frame.objects, detections))
        return records

    def compute(self, records: Sequence[Record]) -> dict[str, float]:
        frames = [(record.labels, record.detections) for record in records]
        return average_precisions(frames, [name for name in MIN_IOU if name in records[0].classes])

    def write(self, records: Sequence[Record], folder: Path) -> None:
        """One result file per frame, in the benchmark's format."""
        folder.mkdir(parents=True, exist_ok=True)
        for record in records:
            write_results(record.detections, folder / f"{record.frame_id}.txt")

    def draw(self, predictions: Sequence[Detections], batch: Mapping[str, Any], folder: Path) -> None:
        """One picture per frame: the predictions over the truth, from above."""
        folder.mkdir(parents=True, exist_ok=True)
        for index, found in enumerate(predictions):
            frame_id, shown = batch["frame"][index].id, found.scores >= self.draw_threshold
            rows = zip(found.labels[shown].tolist(), found.scores[shown].tolist(), strict=True)
            captions = [f"{batch['classes'][index][label]} {score:.2f}" for label, score in rows]
            figure = draw_from_above(batch["points"][index], batch["boxes"][index], found.boxes[shown], captions)
            figure.suptitle(f"Frame {frame_id}")
            figure.savefig(folder / f"{frame_id}.png", dpi=120)
