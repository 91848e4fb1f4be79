"""Per-class IoU and mIoU of point labels, and pictures of them from above."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from zerotrain.errors import InputError
from zerotrain.perception.datasets.nuscenes import NUSCENES
from zerotrain.perception.datasets.point_labels import IGNORED
from zerotrain.perception.datasets.semantickitti import SEMANTICKITTI

NAMED_CLASSES = {"nuscenes": list(NUSCENES.classes), "semantickitti": list(SEMANTICKITTI.classes)}


class SegmentationIoU:
    """Scores one confusion matrix, summed over all scans, in percent.

    `classes` names the labels 1, 2, ..., or is "nuscenes" or "semantickitti". Points labelled 0 are not scored. A class
    that is neither present nor predicted has no IoU, and stays out of the mean.

    A batch holds its scans end to end in `points` and `labels`, with their `sizes` and `ids`. Predictions are a
    tensor of labels per scan.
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
        size = len(self.classes) + 1
        return [
            np.bincount(truth * size + predicted, minlength=size * size).reshape(size, size)
            for truth, predicted in self._label_pairs(predictions, batch)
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

    def draw(self, predictions: Sequence[Tensor], batch: Mapping[str, Any], folder: Path) -> None:
        """Write ID.png for each scan: the truth, the prediction, and the wrong points over the truth."""
        folder.mkdir(parents=True, exist_ok=True)
        scans = zip(batch["ids"], batch["points"].split(batch["sizes"]), strict=True)
        for (name, points), (truth, predicted) in zip(scans, self._label_pairs(predictions, batch), strict=True):
            self._draw_scan(points.cpu().numpy(), truth, predicted, folder / f"{name}.png")

    def _label_pairs(
        self, predictions: Sequence[Tensor], batch: Mapping[str, Any]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        pairs = []
        for name, truth, predicted in zip(
            batch["ids"], batch["labels"].split(batch["sizes"]), predictions, strict=True
        ):
            pair = truth.cpu().long().numpy(), predicted.cpu().long().numpy()
            if truth.shape != predicted.shape:
                raise InputError(f"Scan {name} has {len(truth)} points, but predictions of shape {pair[1].shape}.")
            if any(((labels < 0) | (labels > len(self.classes))).any() for labels in pair):
                raise InputError(
                    f"Scan {name} has true or predicted labels outside 0 to {len(self.classes)}. The metric's "
                    "`classes` must name every label but 0 of the data set and the model."
                )
            pairs.append(pair)
        return pairs

    def _draw_scan(self, points: np.ndarray, truth: np.ndarray, predicted: np.ndarray, path: Path) -> None:
        # Matplotlib is slow to import, and most runs draw nothing.
        from matplotlib import colormaps
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch

        shades = np.array(colormaps["tab20"](np.r_[0:20:2, 1:20:2]))[:, :3]
        palette = np.vstack([[0.9, 0.9, 0.9], np.resize(shades, (len(self.classes), 3))])
        upwards = np.argsort(points[:, 2])
        (x, y), truth, predicted = points[upwards, :2].T, truth[upwards], predicted[upwards]
        scored = truth != IGNORED
        wrong = scored & (truth != predicted)
        panels = {
            f"{path.stem}: truth": palette[truth],
            "prediction": palette[predicted],
            f"in black, the {wrong.sum():,} wrong points of {scored.sum():,}": 0.6 + 0.4 * palette[truth],
        }
        dots: dict[str, Any] = dict(s=float(np.clip(1e5 / max(len(x), 1), 1, 8)), linewidths=0)

        figure = Figure(figsize=(18, 7), layout="constrained")
        axes = figure.subplots(1, 3, sharex=True, sharey=True)
        for axis, (title, colours) in zip(axes, panels.items(), strict=True):
            axis.scatter(x, y, c=colours, **dots)
            axis.set(title=title, xlabel="x (m)", aspect="equal")
        axes[0].set_ylabel("y (m)")
        axes[2].scatter(x[wrong], y[wrong], c="black", **dots)
        names = ["unlabelled", *self.classes]
        legend = [Patch(color=palette[label], label=names[label]) for label in np.union1d(truth, predicted)]
        figure.legend(handles=legend, loc="outside lower center", ncols=10)
        figure.savefig(path, dpi=110)
