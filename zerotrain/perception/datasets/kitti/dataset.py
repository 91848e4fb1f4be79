"""What real and generated frames share: augmenting, cropping, resampling and batching."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti.augment import build_augmentations
from zerotrain.perception.datasets.kitti.labels import TYPES
from zerotrain.perception.datasets.kitti.paste import ObjectBank, Paste
from zerotrain.perception.datasets.kitti.scene import Frame, Scene
from zerotrain.perception.ops.boxes import wrap_angle


class DetectionDataset(Dataset, ABC):
    """A sample has `points` (N, 4), `boxes` (M, 7), `labels` (M,) that index its `classes`, and its `frame`.

    A batch has the same keys, each with a list of one entry per sample.
    """

    augmentations_off: frozenset[str] = frozenset()

    def __init__(
        self,
        classes: Sequence[str],
        point_range: Sequence[float],
        num_points: int | None,
        augmentations: Mapping[str, Any] | None,
    ) -> None:
        if not classes or not set(classes) <= set(TYPES[:-1]):
            raise InputError(f"classes={classes!r} must be a list of some of: {', '.join(TYPES[:-1])}.")
        if len(point_range) != 6 or not np.less(point_range[:3], point_range[3:]).all():
            raise InputError(f"point_range={point_range!r} must be the least x, y and z, then the greatest.")
        if num_points is not None and num_points < 1:
            raise InputError(f"num_points={num_points} must be positive, or None to keep each scan's own number.")
        self.classes = list(classes)
        self.low, self.high = np.reshape(point_range, (2, 3))
        self.num_points = num_points
        self.augmentations = build_augmentations(augmentations or {})
        if isinstance(paste := self.augmentations.get("paste"), Paste):
            paste.stock(self.object_bank())

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load(self, index: int) -> tuple[Frame, Scene]:
        """The frame as recorded. The caller may edit the scene."""

    def object_bank(self) -> ObjectBank:
        return ObjectBank.cut_from(self.load(index)[1] for index in range(len(self)))

    def __getitem__(self, index: int) -> dict[str, Any]:
        frame, scene = self.load(index)
        rng = np.random.default_rng(np.random.randint(2**32, dtype=np.int64))
        for name, augment in self.augmentations.items():
            if name not in self.augmentations_off:
                augment(scene, rng)

        points = scene.points[self._in_range(scene.points[:, :3])]
        if self.num_points is not None:
            points = _resample(points, self.num_points)
        wanted = np.isin(scene.names, self.classes) & self._in_range(scene.boxes[:, :2])
        boxes = torch.from_numpy(scene.boxes[wanted])
        boxes[:, 6] = wrap_angle(boxes[:, 6])
        labels = torch.tensor([self.classes.index(name) for name in scene.names[wanted]], dtype=torch.long)
        return dict(points=torch.from_numpy(points), boxes=boxes, labels=labels, classes=self.classes, frame=frame)

    @staticmethod
    def collate(samples: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
        return {key: [sample[key] for sample in samples] for key in samples[0]}

    def _in_range(self, coordinates: np.ndarray) -> np.ndarray:
        axes = coordinates.shape[1]
        return ((coordinates >= self.low[:axes]) & (coordinates < self.high[:axes])).all(axis=1)


def _resample(points: np.ndarray, count: int) -> np.ndarray:
    """Exactly `count` points in a mixed order, repeated only if there are too few."""
    if len(points) == 0:
        return np.zeros((count, 4), dtype=np.float32)
    # A fixed order keeps scores repeatable. The `shuffle` augmentation is what varies the choice in training.
    return points[np.resize(np.random.default_rng(0).permutation(len(points)), count)]
