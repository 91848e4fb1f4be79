"""One frame's points and boxes, on their way from a reader to a sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from zerotrain.perception.datasets.kitti.camera import Camera
from zerotrain.perception.datasets.kitti.labels import Objects
from zerotrain.perception.ops.boxes import Detections, points_in_boxes

# Testing a point against a box takes about 50 bytes, and the answer takes one.
_PAIRS_AT_ONCE = 2**21


@dataclass
class Frame:
    """What scoring needs: all of the frame's labels, untouched by cropping and augmentation."""

    id: str
    camera: Camera | None
    objects: Objects

    def lidar_boxes(self, objects: Objects) -> np.ndarray:
        if self.camera is None:
            return objects.upright_boxes.astype(np.float32)
        return self.camera.lidar_boxes(objects)

    def describe(self, found: Detections, classes: Sequence[str]) -> Objects:
        """A detector's boxes in the terms of this frame's labels."""
        names = np.array(classes)[found.labels.cpu().numpy()]
        convert = Objects.from_boxes if self.camera is None else self.camera.objects
        return convert(found.boxes.cpu().numpy(), names, found.scores.cpu().numpy())


@dataclass
class Scene:
    """In the lidar's frame. It holds the objects of every type, since pasted and moved ones must avoid them all."""

    points: np.ndarray
    boxes: np.ndarray
    names: np.ndarray
    road: np.ndarray | None = None
    """(a, b, c) of the plane z = a x + b y + c, where it is known."""
    beyond_hard: np.ndarray | None = None
    """A mask of the recorded objects that have no difficulty, where the labels tell."""

    def points_in(self, boxes: np.ndarray) -> np.ndarray:
        """A mask (points, boxes)."""
        points = torch.from_numpy(self.points)
        boxes_at_once = max(_PAIRS_AT_ONCE // max(len(points), 1), 1)
        groups = torch.from_numpy(boxes).split(boxes_at_once)
        return torch.cat([points_in_boxes(points, group) for group in groups], dim=1).numpy()
