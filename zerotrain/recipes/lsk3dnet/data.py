"""Labelled scans as LSK3DNet takes them: cropped, augmented, and with surface normals."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch

from zerotrain.errors import InputError
from zerotrain.perception.datasets import nuscenes, semantickitti
from zerotrain.perception.datasets.held_out import refuse_shared
from zerotrain.perception.datasets.point_labels import IGNORED, LabelFormat, ScanPaths
from zerotrain.perception.metrics.scan_drawing import draw_labels
from zerotrain.perception.sample_files import sample_file
from zerotrain.recipes.lsk3dnet.samples import Sample, Scans
from zerotrain.recipes.lsk3dnet.unlabelled import ScanFilesToLabel, UnlabelledScans

# The second number of scans is read only if the first shows nothing to learn.
_SURVEYED_SCANS = (16, 256)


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
        copied = copy.copy(self)
        copied.augmentations = ()
        copied._evaluating = True
        return copied

    def __getitem__(self, index: int) -> Sample:
        name, points, labels = self.load(index)
        inside = self.in_range(points)
        for_metric: Sample = {}
        if self._evaluating:
            # With no point in range to take a label from, the model labels them all, as it does in a prediction.
            if not inside.any():
                inside[:] = True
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
        return _survey(self, training)

    def output_names(self, method: str, dataset: Any) -> list[str]:
        return ["*.png"]

    def draw_batch(self, batch: dict[str, Any], folder: Path) -> None:
        """Writes ID.png for each scan: its labels from above."""
        highest = int(batch["labels"].max()) if len(batch["labels"]) else IGNORED
        names = self.label_names(highest)
        all_points = batch["points"].split(batch["sizes"])
        all_labels = batch["labels"].split(batch["sizes"])
        for name, points, labels in zip(batch["ids"], all_points, all_labels, strict=True):
            path = folder / sample_file(name, ".png")
            draw_labels(path, points.cpu().numpy(), names, {name: labels.cpu().numpy()})


class _ScansOnDisk(LabelledScans):
    layout: LabelFormat
    files: list[ScanPaths]
    split: str

    def __len__(self) -> int:
        return len(self.files)

    def named_inputs(self) -> list[tuple[str, Path]]:
        return [(each.id, each.scan) for each in self.files]

    def load(self, index: int) -> tuple[str, np.ndarray, np.ndarray]:
        points, labels = self.layout.read(self.files[index])
        return self.files[index].id, points, labels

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
        classes = settings.get("classes")
        layout = cls.layout if classes is None else nuscenes.with_classes(classes)
        notes = nuscenes.submission_notes(name) if name else {}
        return ScanFilesToLabel(scans, layout, settings, notes)


def _survey(scans: LabelledScans, training: bool) -> str:
    """The points per class in some evenly spread scans. Raises if none of them has a labelled point in range."""
    total = len(cast(Sized, scans))
    for most in _SURVEYED_SCANS:
        chosen = range(0, total, math.ceil(total / most))
        counts, outside, faults = _count(scans, chosen, training)
        if set(counts) - {IGNORED}:
            break
    else:
        if len(faults) == len(chosen):
            raise faults[0]
        found = f"There is nothing to {'train on' if training else 'score'} in {len(chosen):,} evenly spread scans"
        if counts:
            raise InputError(
                f"{found}: none of their {counts.total():,} points in range has a class's label. Check the label files."
            )
        raise InputError(
            f"{found}: none of their {outside:,} points is in the point_range {scans.point_range}. Scans must be in "
            "metres from the lidar. If they are, set the point_range of the data sets and of the model to fit them."
        )
    names = scans.label_names(max(counts))
    per_class = ", ".join(f"{name} ({counts[label]:,})" for label, name in enumerate(names) if label != IGNORED)
    lines = [f"{total:,} scans. Points per class in {len(chosen):,} evenly spread ones: {per_class}."]
    if training:
        lines.append(f"Left out: points outside point_range ({outside:,}), points with no class ({counts[IGNORED]:,}).")
    else:
        lines.append(
            f"Left out: points with no class ({counts[IGNORED]:,}). Points outside point_range ({outside:,}) are "
            "scored by the label of the nearest one inside."
        )
    if faults:
        lines.append(f"{len(faults)} of those scans cannot be read. The first: {faults[0]}")
    return "\n".join(lines)


def _count(scans: LabelledScans, chosen: range, training: bool) -> tuple[Counter[int], int, list[InputError]]:
    """The points in range by label, the number of the others, and what was wrong with any training scans."""
    counts: Counter[int] = Counter()
    outside = 0
    faults = []
    for index in chosen:
        try:
            _, points, labels = scans.load(index)
        except InputError as error:
            # With data.on_error="skip", a run gets past a bad training scan.
            if not training:
                raise
            faults.append(error)
            continue
        inside = scans.in_range(points)
        found, numbers = np.unique(labels[inside], return_counts=True)
        counts.update(dict(zip(found.tolist(), numbers.tolist(), strict=True)))
        outside += int((~inside).sum())
    return counts, outside, faults
