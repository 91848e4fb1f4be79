"""Predictions over the truth, seen from above."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from zerotrain.perception.datasets.kitti.drawing import draw_from_above
from zerotrain.perception.ops.boxes import Detections
from zerotrain.perception.sample_files import sample_file


def draw_predictions(
    predictions: Sequence[Detections], batch: Mapping[str, Any], folder: Path, threshold: float
) -> None:
    """One picture per frame, with the boxes that score `threshold` or more."""
    for index, found in enumerate(predictions):
        frame_id = batch["frame"][index].id
        shown = found.scores >= threshold
        rows = zip(found.labels[shown].tolist(), found.scores[shown].tolist(), strict=True)
        captions = [f"{batch['classes'][index][label]} {score:.2f}" for label, score in rows]
        path = folder / sample_file(frame_id, ".png")
        draw_from_above(path, frame_id, batch["points"][index], batch["boxes"][index], found.boxes[shown], captions)
