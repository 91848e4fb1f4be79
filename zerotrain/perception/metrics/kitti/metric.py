"""The metric as the trainer sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zerotrain.perception.datasets.kitti.drawing import draw_from_above
from zerotrain.perception.datasets.kitti.labels import Objects
from zerotrain.perception.datasets.kitti.plain_labels import write_frame
from zerotrain.perception.metrics.kitti.protocol import average_precisions, least_overlaps
from zerotrain.perception.ops.boxes import Detections
from zerotrain.perception.sample_files import OutputNames, files_of_samples, sample_file


@dataclass
class Record:
    frame_id: str
    classes: Sequence[str]
    labels: Objects
    detections: Objects
    has_camera: bool = True


class KittiAP:
    """Scores a detector's `Detections` on batches of `Kitti`, `LidarFolder` or `SyntheticKitti`, for their classes.

    `min_iou` maps a class to the overlap that a detection must exceed, in place of 0.7 for cars and 0.5 for others.
    `draw_threshold` is the least score of a box in a picture. It does not touch the scores.
    """

    def __init__(self, draw_threshold: float = 0.2, min_iou: Mapping[str, float] | None = None) -> None:
        self.draw_threshold = draw_threshold
        self.min_iou = dict(min_iou or {})
        least_overlaps(list(self.min_iou), self.min_iou)

    def process(self, predictions: Sequence[Detections], batch: Mapping[str, Any]) -> list[Record]:
        return [
            Record(frame.id, classes, frame.objects, frame.describe(found, classes), frame.camera is not None)
            for found, frame, classes in zip(predictions, batch["frame"], batch["classes"], strict=True)
        ]

    def compute(self, records: Sequence[Record]) -> dict[str, float]:
        frames = [(record.labels, record.detections) for record in records]
        return average_precisions(frames, records[0].classes, self.min_iou, records[0].has_camera)

    def output_names(self, method: str, dataset: Any) -> OutputNames:
        return files_of_samples(dataset, ".png" if method == "draw" else ".txt")

    def write(self, records: Sequence[Record], folder: Path) -> None:
        """One result file per frame, in the format of its labels."""
        for record in records:
            write_frame(record.detections, folder, record.frame_id, record.has_camera)

    def draw(self, predictions: Sequence[Detections], batch: Mapping[str, Any], folder: Path) -> None:
        """One picture per frame: the predictions over the truth, if there is any, from above."""
        for index, found in enumerate(predictions):
            frame_id = batch["frame"][index].id
            shown = found.scores >= self.draw_threshold
            rows = zip(found.labels[shown].tolist(), found.scores[shown].tolist(), strict=True)
            captions = [f"{batch['classes'][index][label]} {score:.2f}" for label, score in rows]
            path = folder / sample_file(frame_id, ".png")
            draw_from_above(path, frame_id, batch["points"][index], batch["boxes"][index], found.boxes[shown], captions)
