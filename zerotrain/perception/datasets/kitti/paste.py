"""Pasting objects that were cut from the training frames."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.random import Generator

from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti.labels import TYPES
from zerotrain.perception.datasets.kitti.scene import Scene
from zerotrain.perception.ops.box_overlap import bev_iou


@dataclass
class ObjectBank:
    """Every labelled object of a split, where it stood. Object i owns points[starts[i]:starts[i + 1]]."""

    names: np.ndarray
    boxes: np.ndarray
    starts: np.ndarray
    points: np.ndarray

    @classmethod
    def cut_from(cls, scenes: Iterable[Scene]) -> "ObjectBank":
        names, boxes, clouds = [], [], [np.zeros((0, 4), dtype=np.float32)]
        for scene in scenes:
            names.append(scene.names)
            boxes.append(scene.boxes)
            clouds += [scene.points[inside] for inside in scene.points_in(scene.boxes).T]
        starts = np.cumsum([len(cloud) for cloud in clouds])
        return cls(np.concatenate(names), np.concatenate(boxes), starts, np.concatenate(clouds))

    @classmethod
    def load(cls, path: Path) -> "ObjectBank":
        with path.open("rb") as file, np.load(file) as arrays:
            return cls(**arrays)

    def save(self, path: Path) -> None:
        np.savez(path, **vars(self))


@dataclass
class Paste:
    """Draw `counts[type]` objects of each type, and paste those that overlap nothing."""

    counts: dict[str, int] = field(default_factory=lambda: {"Car": 15})
    min_points: int = 5
    top_up: bool = False
    """Count the objects that the scene already has towards `counts`."""
    on_road: bool = False
    """Stand the objects on the scene's road, where its plane is known."""

    def __post_init__(self) -> None:
        for name, count in self.counts.items():
            if name not in TYPES or not isinstance(count, int):
                raise InputError(
                    f"augmentations.paste.counts cannot hold {name}={count!r}. "
                    f"It maps types ({', '.join(TYPES[:-1])}) to whole numbers."
                )

    def stock(self, bank: ObjectBank) -> None:
        """Give it the objects to draw from."""
        self._bank = bank
        dense = np.diff(bank.starts) >= self.min_points
        self._choices = {name: np.flatnonzero(dense & (bank.names == name)) for name in self.counts}

    def __call__(self, scene: Scene, rng: Generator) -> None:
        bank = self._bank
        drawn = np.zeros(0, dtype=int)
        for name, choices in self._choices.items():
            wanted = self.counts[name] - (int((scene.names == name).sum()) if self.top_up else 0)
            drawn = np.append(drawn, rng.choice(choices, np.clip(wanted, 0, len(choices)), replace=False))

        boxes, clouds = bank.boxes[drawn], []
        blocked = bev_iou(boxes, scene.boxes).sum(axis=1) > 0
        overlaps = bev_iou(boxes, boxes) > 0
        for row, index in enumerate(drawn):
            if blocked[row]:
                continue
            blocked[row + 1 :] |= overlaps[row, row + 1 :]
            clouds.append(bank.points[bank.starts[index] : bank.starts[index + 1]].copy())
            if self.on_road and scene.road is not None:
                x, y, z, _, _, height, _ = boxes[row]
                lift = scene.road @ [x, y, 1] - (z - height / 2)
                boxes[row, 2] += lift
                clouds[-1][:, 2] += lift

        covered = scene.points_in(boxes[~blocked]).any(axis=1)
        scene.points = np.concatenate([*clouds, scene.points[~covered]])
        scene.boxes = np.concatenate([scene.boxes, boxes[~blocked]])
        scene.names = np.concatenate([scene.names, bank.names[drawn[~blocked]]])
