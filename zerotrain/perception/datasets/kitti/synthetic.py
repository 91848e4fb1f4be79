"""Generated street scenes, for trying a set-up with no download."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti.augment import rotate_xy
from zerotrain.perception.datasets.kitti.camera import USUAL_IMAGE_SIZE, Camera
from zerotrain.perception.datasets.kitti.dataset import DetectionDataset
from zerotrain.perception.datasets.kitti.files import ScanFiles
from zerotrain.perception.datasets.kitti.reader import Kitti
from zerotrain.perception.datasets.kitti.scene import Frame, Scene
from zerotrain.perception.ops.box_overlap import bev_iou

_SIZES = {"Car": (3.9, 1.6, 1.56), "Pedestrian": (0.8, 0.6, 1.73), "Cyclist": (1.76, 0.6, 1.73)}
_ROAD_Z = -1.7
_SHARE_ON_OBJECTS = 0.6
_TRIES_PER_OBJECT = 200
_CAMERA = Camera(
    from_lidar=np.array([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]]),
    projection=np.array([[720.0, 0, 621, 0], [0, 720, 175, 0], [0, 0, 1, 0]]),
    image_size=USUAL_IMAGE_SIZE,
)


class SyntheticKitti(DetectionDataset):
    """`size` scenes of a flat road with `objects` boxes and `num_points` points each. They depend on `seed` alone."""

    def __init__(
        self,
        size: int = 256,
        seed: int = 0,
        objects: int = 6,
        classes: Sequence[str] = ("Car",),
        point_range: Sequence[float] = (0, -16, -3, 32, 16, 1),
        num_points: int = 2048,
        augmentations: Mapping[str, Any] | None = None,
    ) -> None:
        if not set(classes) <= set(_SIZES):
            raise InputError(f"classes={classes!r} must be a list of some of: {', '.join(_SIZES)}.")
        if size < 1 or seed < 0 or objects < 0:
            raise InputError(f"size={size} must be positive, and seed={seed} and objects={objects} not negative.")
        self.size = size
        self.seed = seed
        self.objects = objects
        self.scan_size = num_points
        self.generated = list(classes)
        super().__init__(classes, point_range, num_points, augmentations)

    @classmethod
    def for_inputs(cls, inputs: Path | None, **settings: Any) -> ScanFiles:
        """Real scans, cropped and resampled as the generated ones are."""
        if inputs is None:
            raise InputError("Generated scenes have no splits. Give a scan, or a folder of scans.")
        return Kitti.for_inputs(inputs, **{key: settings[key] for key in ("classes", "point_range", "num_points")})

    def __len__(self) -> int:
        return self.size

    def sample_classes(self, index: int) -> set[str]:
        _, names = self._start(index)
        return set(names.tolist()) & set(self.classes)

    def survey(self, training: bool) -> str:
        unknown = [name for name in self.generated if name not in self.classes]
        if self.objects == 0 or unknown == self.generated:
            raise InputError(
                f"Scenes with objects={self.objects} of {', '.join(self.generated)} hold none of the classes "
                f"{', '.join(self.classes)}. Raise objects, or change classes."
            )
        scenes = f"{self.size} generated scenes, each with {self.objects} objects of {', '.join(self.generated)}."
        if unknown:
            return f"{scenes} The model does not know {', '.join(unknown)}."
        return scenes

    def load(self, index: int) -> tuple[Frame, Scene]:
        rng, names = self._start(index)
        boxes = np.zeros((0, 7))
        for name in names:
            boxes = np.vstack([boxes, self._place(name, boxes, rng)])

        clouds = [_surface(box, int(self.scan_size * _SHARE_ON_OBJECTS / len(boxes)), rng) for box in boxes]
        low = [*self.low[:2], _ROAD_Z - 0.05, 0]
        high = [*self.high[:2], _ROAD_Z, 0.4]
        road = rng.uniform(low, high, (self.scan_size - sum(map(len, clouds)), 4))
        points = np.concatenate([*clouds, road]).astype(np.float32)

        frame = Frame(f"{index:06d}", _CAMERA, _CAMERA.objects(boxes, names, np.zeros(len(boxes))))
        return frame, Scene(points, boxes.astype(np.float32), names, np.array([0, 0, _ROAD_Z]))

    def _start(self, index: int) -> tuple[Generator, np.ndarray]:
        """The scene's random numbers, and the types of its objects."""
        rng = np.random.default_rng([self.seed, range(self.size)[index]])
        return rng, rng.choice(self.generated, self.objects)

    def _place(self, name: str, others: np.ndarray, rng: Generator) -> np.ndarray:
        """A box in the camera's view, roughly along the road, with room around it."""
        tries = np.empty((_TRIES_PER_OBJECT, 7))
        tries[:, 3:6] = np.multiply(_SIZES[name], rng.uniform(0.92, 1.08, 3))
        tries[:, :2] = self.low[:2] + 2 + rng.random((len(tries), 2)) * (self.high[:2] - self.low[:2] - 4)
        tries[:, 2] = _ROAD_Z + tries[:, 5] / 2
        tries[:, 6] = rng.normal(0, 0.15) + rng.choice([0, np.pi])
        roomy = tries + np.array([0, 0, 0, 1, 1, 0, 0])
        fitting = tries[_CAMERA.sees(tries) & (tries[:, 0] > 5) & ~bev_iou(roomy, others).any(axis=1)]
        if len(fitting) == 0:
            raise InputError(f"{self.objects} objects do not fit ahead of the camera. Widen point_range, or ask fewer.")
        return fitting[0]


def _surface(box: np.ndarray, count: int, rng: Generator) -> np.ndarray:
    """Points just inside the sides and top of a box, whose front third is lower, so that its heading shows."""
    unit = rng.uniform(-0.49, 0.49, (count, 3))
    face = rng.integers(0, 3, count)
    unit[np.arange(count), face] = np.where(face == 2, 0.49, rng.choice([-0.49, 0.49], count))
    front = unit[:, 0] > 1 / 6
    unit[front, 2] = np.minimum(unit[front, 2], 0.05)
    local = unit * box[3:6]
    xy = rotate_xy(local[:, :2], box[6]) + box[:2]
    z = local[:, 2] + box[2]
    intensity = rng.uniform(0.2, 1, count)
    return np.column_stack([xy, z, intensity])
