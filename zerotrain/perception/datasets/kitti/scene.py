"""One frame's points and boxes, on their way from a reader to a sample."""

from dataclasses import dataclass

import numpy as np
import torch

from zerotrain.perception.datasets.kitti.camera import Camera
from zerotrain.perception.datasets.kitti.labels import Objects
from zerotrain.perception.ops.boxes import points_in_boxes


@dataclass
class Frame:
    """What scoring needs: all of the frame's labels, untouched by cropping and augmentation."""

    id: str
    camera: Camera
    objects: Objects


@dataclass
class Scene:
    """In the lidar's frame. It holds the objects of every type, since pasted and moved ones must avoid them all."""

    points: np.ndarray
    boxes: np.ndarray
    names: np.ndarray
    road: np.ndarray | None = None
    """(a, b, c) of the plane z = a x + b y + c, where it is known."""

    def points_in(self, boxes: np.ndarray) -> np.ndarray:
        """A mask (points, boxes)."""
        return points_in_boxes(torch.from_numpy(self.points), torch.from_numpy(boxes)).numpy()
