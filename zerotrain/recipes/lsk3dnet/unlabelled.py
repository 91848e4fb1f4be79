"""Scans to predict on, and the files that give each of their points a label."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zerotrain.errors import InputError
from zerotrain.perception.datasets.point_labels import LabelFormat, ScanToLabel
from zerotrain.perception.datasets.scans import is_measured, read_scan
from zerotrain.perception.ops.nearest import nearest_labels
from zerotrain.perception.sample_files import OutputNames
from zerotrain.recipes.lsk3dnet.samples import Sample, Scans

log = logging.getLogger(__name__)


class UnlabelledScans(Scans):
    """The model sees each scan as in an evaluation. `notes` are text files that belong beside the results."""

    layout: LabelFormat

    def __init__(
        self, layout: LabelFormat, settings: Mapping[str, Any], notes: Mapping[Path, str] | None = None
    ) -> None:
        super().__init__(settings.get("point_range"), settings.get("normals", "surface"))
        self.layout = layout
        self.notes = notes or {}

    def load(self, index: int) -> tuple[str, np.ndarray, Path]:
        """A scan's id, every one of its points as float32 (N, 4), and where its result belongs."""
        raise NotImplementedError

    def __getitem__(self, index: int) -> Sample:
        name, points, result = self.load(index)
        finite = is_measured(points)
        seen = finite & self.in_range(points)
        if not seen.any():
            log.warning("No point of the scan %s is in the point_range, so its labels are mere guesses.", name)
            seen = finite
        rest = {"result": str(result), "seen": torch.from_numpy(seen), "unseen": torch.from_numpy(points[~seen, :3])}
        return self.sample(name, points[seen]) | {"rest": rest}

    def write_results(self, predictions: Sequence[Tensor], batch: Mapping[str, Any], folder: Path) -> None:
        all_points = batch["points"].split(batch["sizes"])
        for predicted, points, rest in zip(predictions, all_points, batch["rest"], strict=True):
            if len(predicted) and predicted.max() > len(self.layout.classes):
                raise InputError(
                    f"The model predicts the label {int(predicted.max())}, but {self.layout.name} has only "
                    f"{len(self.layout.classes)} classes. Set model.num_labels to one more than that."
                )
            labels = predicted.new_ones(len(rest["seen"]))
            if len(predicted):
                labels[rest["seen"]] = predicted
                labels[~rest["seen"]] = nearest_labels(rest["unseen"], points[:, :3], predicted)
            _write(folder / rest["result"], self.layout.encode(labels.cpu().numpy()))
        for path, text in self.notes.items():
            _write(folder / path, text.encode())


class ScanFilesToLabel(UnlabelledScans):
    def __init__(
        self,
        files: Sequence[ScanToLabel],
        layout: LabelFormat,
        settings: Mapping[str, Any],
        notes: Mapping[Path, str] | None = None,
    ) -> None:
        super().__init__(layout, settings, notes)
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def named_inputs(self) -> list[tuple[str, Path]]:
        return [(each.id, each.scan) for each in self.files]

    def output_names(self, method: str, dataset: Any) -> OutputNames:
        results = [(str(each.result), each.scan) for each in self.files]
        return [*results, *map(str, self.notes)]

    def load(self, index: int) -> tuple[str, np.ndarray, Path]:
        name, scan, result = self.files[index]
        return name, read_scan(scan, self.layout.columns)[:, :4], result


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
