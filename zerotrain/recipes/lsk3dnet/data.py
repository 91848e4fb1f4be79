"""Labelled scans as LSK3DNet takes them: cropped, augmented, and with surface normals."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from zerotrain.errors import InputError
from zerotrain.perception.datasets import nuscenes, semantickitti
from zerotrain.perception.datasets.point_labels import LabelFormat, ScanFiles
from zerotrain.perception.ops.normals import surface_normals
from zerotrain.recipes.lsk3dnet.geometry import check_point_range

Sample = dict[str, Any]


def _dropout(points: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> None:
    replaced = rng.random(len(points)) < rng.uniform(0, 0.2)
    points[replaced], labels[replaced] = points[:1], labels[:1]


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


class LabelledScans(Dataset[Sample]):
    """What the recipe's data sets share. Points outside `point_range` are dropped, and None keeps them all."""

    augmentations_off: frozenset[str] = frozenset()

    def __init__(self, point_range: Sequence[float] | None, augmentations: Sequence[str]) -> None:
        if point_range is not None:
            check_point_range(point_range)
        if not set(augmentations) <= set(AUGMENTATIONS):
            raise InputError(f"augmentations must be a list of names from {list(AUGMENTATIONS)}, not {augmentations}.")
        self.point_range, self.augmentations = point_range, tuple(augmentations)

    def load(self, index: int) -> tuple[str, np.ndarray, np.ndarray]:
        """A scan's id, its points as float32 (N, 4), and their int64 labels. The caller may edit the arrays."""
        raise NotImplementedError

    def __getitem__(self, index: int) -> Sample:
        name, points, labels = self.load(index)
        if self.point_range is not None:
            inside = ((points[:, :3] > self.point_range[:3]) & (points[:, :3] < self.point_range[3:])).all(1)
            points, labels = points[inside], labels[inside]
        rng = np.random.default_rng(np.random.randint(2**32))
        for key, augment in AUGMENTATIONS.items():
            if key in self.augmentations and key not in self.augmentations_off:
                augment(points, labels, rng)
        return {"id": name, "points": points, "normals": surface_normals(points[:, :3]), "labels": labels}

    @staticmethod
    def collate(samples: Sequence[Sample]) -> dict[str, Any]:
        """Lay the scans end to end."""
        batch = {
            key: torch.from_numpy(np.concatenate([sample[key] for sample in samples]))
            for key in ("points", "normals", "labels")
        }
        sizes = [len(sample["labels"]) for sample in samples]
        return {**batch, "sizes": sizes, "ids": [sample["id"] for sample in samples]}


class _ScansOnDisk(LabelledScans):
    layout: LabelFormat
    files: list[ScanFiles]

    def __len__(self) -> int:
        return len(self.files)

    def load(self, index: int) -> tuple[str, np.ndarray, np.ndarray]:
        return self.files[index].id, *self.layout.read(self.files[index])


class SemanticKitti(_ScansOnDisk):
    """SemanticKITTI's 19 classes. `root` holds `sequences`."""

    layout = semantickitti.SEMANTICKITTI

    def __init__(
        self,
        root: str,
        split: str = "train",
        point_range: Sequence[float] | None = None,
        augmentations: Sequence[str] = (),
    ) -> None:
        super().__init__(point_range, augmentations)
        self.files = semantickitti.list_scans(Path(root).expanduser(), split)


class NuScenesLidarseg(_ScansOnDisk):
    """The 16 classes of nuScenes-lidarseg. `root` holds `samples`, `lidarseg` and the tables' folder, `version`."""

    layout = nuscenes.NUSCENES

    def __init__(
        self,
        root: str,
        split: str = "train",
        version: str = "v1.0-trainval",
        point_range: Sequence[float] | None = None,
        augmentations: Sequence[str] = (),
    ) -> None:
        super().__init__(point_range, augmentations)
        self.files = nuscenes.list_scans(Path(root).expanduser(), split, version)
