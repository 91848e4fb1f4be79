"""Per-class IoU and mIoU of point labels, and pictures of them from above."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zerotrain.errors import InputError
from zerotrain.perception.datasets.nuscenes import NUSCENES
from zerotrain.perception.datasets.point_labels import IGNORED, UNLABELLED
from zerotrain.perception.datasets.semantickitti import SEMANTICKITTI
from zerotrain.perception.metrics.scan_drawing import draw_labels
from zerotrain.perception.ops.nearest import nearest_labels
from zerotrain.perception.sample_files import OutputNames, files_of_samples, sample_file

NAMED_CLASSES = {"nuscenes": list(NUSCENES.classes), "semantickitti": list(SEMANTICKITTI.classes)}


class SegmentationIoU:
    """Scores one confusion matrix, summed over all scans, in percent.

    `classes` names the labels 1, 2, ..., or is "nuscenes" or "semantickitti". Points labelled 0 are not scored. A class
    that is neither present nor predicted has no IoU, and stays out of the mean.

    A batch holds its scans end to end in `points` and `labels`, with their `sizes` and `ids`. Predictions are a
    tensor of labels per scan. A batch may also have, for each scan, the `points` and `labels` that lie `outside` what
    the model saw. Those take the prediction of the nearest point that it did see.
    """

    def __init__(self, classes: str | list[str]) -> None:
        self.classes = NAMED_CLASSES.get(classes, []) if isinstance(classes, str) else list(classes)
        if not self.classes or len(set(self.classes)) < len(self.classes):
            raise InputError(
                f"The metric's classes must be one of {list(NAMED_CLASSES)} or a list of distinct names, "
                f"not {classes!r}."
            )

    def process(self, predictions: Sequence[Tensor], batch: Mapping[str, Any]) -> list[np.ndarray]:
        """A confusion matrix per scan: rows are the truth, columns the prediction."""
        if "classes" in batch:
            self._check_names(batch["classes"][0])
        size = len(self.classes) + 1
        pairs = self._label_pairs(predictions, batch)
        if "outside" in batch:
            seen = batch["points"].split(batch["sizes"])
            pairs = list(map(self._with_outside, batch["ids"], pairs, seen, batch["outside"]))
        return [
            np.bincount(truth * size + predicted, minlength=size * size).reshape(size, size)
            for truth, predicted in pairs
        ]

    def compute(self, records: Sequence[np.ndarray]) -> dict[str, float]:
        size = len(self.classes) + 1
        confusion = sum(records, np.zeros((size, size), np.int64))
        confusion[IGNORED] = 0
        if not confusion.any():
            raise InputError("No point of data.val has a label, so there is nothing to score. Check its point_range.")
        hits = confusion.diagonal()[1:]
        unions = (confusion.sum(0) + confusion.sum(1))[1:] - hits
        ious = {
            f"IoU/{name}": float(100 * hit / union)
            for name, hit, union in zip(self.classes, hits, unions, strict=True)
            if union
        }
        return {"mIoU": sum(ious.values()) / len(ious), "accuracy": float(100 * hits.sum() / confusion.sum()), **ious}

    def output_names(self, method: str, dataset: Any) -> OutputNames:
        return files_of_samples(dataset, ".png")

    def draw(self, predictions: Sequence[Tensor], batch: Mapping[str, Any], folder: Path) -> None:
        """Write ID.png for each scan: the prediction and, where there are labels, the truth and the wrong points."""
        scans = zip(batch["ids"], batch["points"].split(batch["sizes"]), strict=True)
        for (name, points), (truth, predicted) in zip(scans, self._label_pairs(predictions, batch), strict=True):
            panels = {f"{name}: prediction": predicted}
            wrong = None
            if "labels" in batch:
                scored = truth != IGNORED
                wrong = scored & (truth != predicted)
                errors = f"in black, the {wrong.sum():,} wrong points of {scored.sum():,}"
                panels = {f"{name}: truth": truth, "prediction": predicted, errors: truth}
            path = folder / sample_file(name, ".png")
            draw_labels(path, points.cpu().numpy(), [UNLABELLED, *self.classes], panels, wrong)

    def _check_names(self, theirs: Sequence[str]) -> None:
        """The metric may call a class by a name of its own, but not by another class's."""
        swapped = any(own != their and own in theirs for own, their in zip(self.classes, theirs, strict=False))
        if theirs and (swapped or len(theirs) != len(self.classes)):
            raise InputError(
                f"The metric's classes are {self.classes}, but the data set has {list(theirs)}. Give "
                "evaluation.metric.classes the data set's names, in their order."
            )

    def _with_outside(
        self, name: str, pair: tuple[np.ndarray, np.ndarray], seen: Tensor, outside: Mapping[str, Tensor]
    ) -> tuple[np.ndarray, np.ndarray]:
        truth, predicted = pair
        if len(outside["labels"]) == 0:
            return pair
        nearest = nearest_labels(outside["points"], seen[:, :3], torch.from_numpy(predicted).to(seen.device))
        far_truth, far_predicted = self._checked(name, outside["labels"], nearest)
        return np.concatenate([truth, far_truth]), np.concatenate([predicted, far_predicted])

    def _label_pairs(
        self, predictions: Sequence[Tensor], batch: Mapping[str, Any]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        truths = batch["labels"] if "labels" in batch else torch.full([sum(batch["sizes"])], IGNORED)
        scans = zip(batch["ids"], truths.split(batch["sizes"]), predictions, strict=True)
        return [self._checked(*scan) for scan in scans]

    def _checked(self, name: str, truth: Tensor, predicted: Tensor) -> tuple[np.ndarray, np.ndarray]:
        pair = truth.cpu().long().numpy(), predicted.cpu().long().numpy()
        if truth.shape != predicted.shape:
            raise InputError(f"Scan {name} has {len(truth)} points, but predictions of shape {pair[1].shape}.")
        if any(((labels < 0) | (labels > len(self.classes))).any() for labels in pair):
            raise InputError(
                f"Scan {name} has true or predicted labels outside 0 to {len(self.classes)}. The metric's "
                "`classes` must name every label but 0 of the data set and the model."
            )
        return pair
