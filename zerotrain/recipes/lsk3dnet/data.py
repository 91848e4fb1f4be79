"""Labelled scans as LSK3DNet takes them: cropped, augmented, and with surface normals."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from zerotrain.errors import InputError
from zerotrain.perception.datasets import nuscenes, semantickitti
from zerotrain.perception.datasets.held_out import refuse_shared
from zerotrain.perception.datasets.point_labels import IGNORED, LabelFormat, ScanFiles
from zerotrain.perception.metrics.scan_drawing import draw_labels
from zerotrain.perception.sample_files import sample_file
from zerotrain.recipes.lsk3dnet.samples import Sample as Sample
from zerotrain.recipes.lsk3dnet.samples import Scans
from zerotrain.recipes.lsk3dnet.survey import survey_scans
from zerotrain.recipes.lsk3dnet.unlabelled import ScanFilesToLabel, UnlabelledScans


def _dropout(points: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> None:
    replaced = rng.random(len(points)) < rng.uniform(0, 0.2)
    points[replaced] = points[:1]
    labels[replaced] = labels[:1]


def _rotate(points: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> None:
    yaw = rng.uniform(0, 2 * np.pi)
    points[:, :2] = points[:, :2] @ np.array([[np.cos(yaw), np.sin(yaw)], [-np.sin(yaw), np.cos(yaw)]])


def _flip(points: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> None:
    points[:, :2] *= rng.choice([-1, 1], size=2)


def _scale(points: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> None:
    points[:, :2] *= rng.uniform(0.95, 1.05)


def _shift(points: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> None:
    points[:, :3] += rng.normal(0, 0.1, size=3)


# Each edits a scan in place. They run in this order.
AUGMENTATIONS: dict[str, Callable[[np.ndarray, np.ndarray, np.random.Generator], None]] = {
    "dropout": _dropout,
    "rotate": _rotate,
    "flip": _flip,
    "scale": _scale,
    "shift": _shift,
}


class LabelledScans(Scans):
    """What the recipe's labelled data sets share."""

    augmentations_off: frozenset[str] = frozenset()
    _evaluating = False

    def __init__(
        self, point_range: Sequence[float] | None, augmentations: Sequence[str], normals: str = "surface"
    ) -> None:
        super().__init__(point_range, normals)
        if not set(augmentations) <= set(AUGMENTATIONS):
            raise InputError(f"augmentations must be a list of names from {list(AUGMENTATIONS)}, not {augmentations}.")
        self.augmentations = tuple(augmentations)

    def load(self, index: int) -> tuple[str, np.ndarray, np.ndarray]:
        """A scan's id, its points as float32 (N, 4), and their int64 labels. The caller may edit the arrays."""
        raise NotImplementedError

    def for_evaluation(self) -> Self:
        """With no augmentation, and with the labelled points that are `outside` the range, which are scored too."""
        twin = copy.copy(self)
        twin.augmentations = ()
        twin._evaluating = True
        return twin

    def __getitem__(self, index: int) -> Sample:
        name, points, labels = self.load(index)
        inside = self.in_range(points)
        for_metric: Sample = {}
        if self._evaluating:
            # With no point in range to take a label from, the model labels them all, as it does in a prediction.
            inside |= not inside.any()
            scored = ~inside & (labels != IGNORED)
            outside = {"points": torch.from_numpy(points[scored, :3]), "labels": torch.from_numpy(labels[scored])}
            for_metric = {"outside": outside, "classes": self.class_names[1:]}
        points = points[inside]
        labels = labels[inside]
        rng = np.random.default_rng(np.random.randint(2**32))
        for key, augment in AUGMENTATIONS.items():
            if key in self.augmentations and key not in self.augmentations_off:
                augment(points, labels, rng)
        return self.sample(name, points) | {"labels": labels} | for_metric

    def survey(self, training: bool) -> str:
        return survey_scans(self, training)

    def output_names(self, method: str, dataset: Any) -> list[str]:
        return ["*.png"]

    def draw_batch(self, batch: dict[str, Any], folder: Path) -> None:
        """Writes ID.png for each scan: its labels from above."""
        names = self.label_names(int(batch["labels"].max()) if len(batch["labels"]) else IGNORED)
        scans = batch["ids"], batch["points"].split(batch["sizes"]), batch["labels"].split(batch["sizes"])
        for name, points, labels in zip(*scans, strict=True):
            path = folder / sample_file(name, ".png")
            draw_labels(path, points.cpu().numpy(), names, {name: labels.cpu().numpy()})


class _ScansOnDisk(LabelledScans):
    layout: LabelFormat
    files: list[ScanFiles]
    split: str

    def __len__(self) -> int:
        return len(self.files)

    def named_inputs(self) -> list[tuple[str, Path]]:
        return [(each.id, each.scan) for each in self.files]

    def load(self, index: int) -> tuple[str, np.ndarray, np.ndarray]:
        return self.files[index].id, *self.layout.read(self.files[index])

    def check_held_out(self, training: Any) -> None:
        if isinstance(training, _ScansOnDisk):
            scans = [each.scan for each in self.files]
            refuse_shared(scans, [each.scan for each in training.files], may_repeat=self.split == training.split)


class SemanticKitti(_ScansOnDisk):
    """SemanticKITTI's 19 classes. `root` holds `sequences`."""

    layout = semantickitti.SEMANTICKITTI

    def __init__(
        self,
        root: str,
        split: str = "train",
        point_range: Sequence[float] | None = None,
        augmentations: Sequence[str] = (),
        normals: str = "surface",
    ) -> None:
        super().__init__(point_range, augmentations, normals)
        self.split = split
        self.files = semantickitti.list_scans(Path(root).expanduser(), split)

    @classmethod
    def for_inputs(cls, inputs: Path | None, root: str, split: str = "val", **settings: Any) -> UnlabelledScans:
        scans = semantickitti.list_inputs(inputs, Path(root).expanduser(), split)
        return ScanFilesToLabel(scans, cls.layout, settings)


class NuScenesLidarseg(_ScansOnDisk):
    """The 16 classes of nuScenes-lidarseg. `root` holds `samples`, `lidarseg` and the tables' folder, `version`.

    For recordings of one's own, `val_scenes` names the scenes that are held out, and `classes` gives each class's ids.
    """

    layout = nuscenes.NUSCENES

    def __init__(
        self,
        root: str,
        split: str = "train",
        version: str = "v1.0-trainval",
        point_range: Sequence[float] | None = None,
        augmentations: Sequence[str] = (),
        normals: str = "surface",
        val_scenes: Sequence[str] | None = None,
        classes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        super().__init__(point_range, augmentations, normals)
        folder = Path(root).expanduser()
        self.split = split
        self.files = nuscenes.list_scans(folder, split, version, val_scenes)
        if classes is None:
            nuscenes.check_categories(folder / version)
        else:
            self.layout = nuscenes.with_classes(classes)

    @classmethod
    def for_inputs(
        cls, inputs: Path | None, root: str, split: str = "val", version: str = "v1.0-trainval", **settings: Any
    ) -> UnlabelledScans:
        scans, name = nuscenes.list_inputs(inputs, Path(root).expanduser(), split, version, settings.get("val_scenes"))
        layout = cls.layout if settings.get("classes") is None else nuscenes.with_classes(settings["classes"])
        return ScanFilesToLabel(scans, layout, settings, nuscenes.submission_notes(name) if name else {})
