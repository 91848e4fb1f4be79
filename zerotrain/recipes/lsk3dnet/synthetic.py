"""Generated streets, seen by a 24-beam lidar."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zerotrain.errors import InputError
from zerotrain.perception.datasets import semantickitti
from zerotrain.perception.datasets.point_labels import IGNORED, LabelFormat
from zerotrain.recipes.lsk3dnet.data import LabelledScans
from zerotrain.recipes.lsk3dnet.unlabelled import ScanFilesToLabel, UnlabelledScans

ROAD, SIDEWALK, BUILDING, CAR, POLE, HEDGE = range(1, 7)
STREETS = LabelFormat(
    name="synthetic_lidarseg",
    columns=4,
    dtype="<u4",
    classes=dict(road=[ROAD], sidewalk=[SIDEWALK], building=[BUILDING], car=[CAR], pole=[POLE], hedge=[HEDGE]),
    ignored=[IGNORED],
)
GROUND = -1.7
REACH = 24.0
BEAMS = 24
RAYS_PER_BEAM = 240
# Label: how many, their size, and how far from the kerb their centres lie (negative is on the road).
OBJECTS = {
    BUILDING: (8, (9.0, 4.0, 5.0), (7.0, 9.0)),
    CAR: (5, (4.2, 1.8, 1.5), (-1.6, -1.0)),
    POLE: (8, (0.35, 0.35, 4.0), (0.5, 1.0)),
    HEDGE: (5, (3.0, 1.0, 1.0), (2.5, 4.0)),
}


class SyntheticLidarseg(LabelledScans):
    """Road, sidewalk, building, car, pole and hedge, as labels 1 to 6. Intensity is noise, so only shape tells."""

    layout = STREETS

    def __init__(
        self,
        size: int = 512,
        seed: int = 0,
        point_range: Sequence[float] | None = None,
        augmentations: Sequence[str] = (),
    ) -> None:
        super().__init__(point_range, augmentations)
        if size < 1 or seed < 0:
            raise InputError(f"synthetic_lidarseg needs a size from 1 and a seed from 0, not {size} and {seed}.")
        self.size = size
        self.seed = seed

    @classmethod
    def for_inputs(cls, inputs: Path | None, **settings: Any) -> UnlabelledScans:
        """Scans in SemanticKITTI's format, or with no `inputs` the generated ones themselves."""
        if inputs is None:
            return _WithoutLabels(cls(**settings), settings)
        return ScanFilesToLabel(semantickitti.list_inputs(inputs, inputs, "test"), STREETS, settings)

    def __len__(self) -> int:
        return self.size

    def load(self, index: int) -> tuple[str, np.ndarray, np.ndarray]:
        if not 0 <= index < self.size:
            raise IndexError(index)
        rng = np.random.default_rng([self.seed, index])
        centres, sizes, kinds = _street(rng)
        rays = _rays()
        faces = np.stack([centres - sizes / 2, centres + sizes / 2])[:, None] / rays[:, None]
        enter = faces.min(0).max(-1)
        leave = faces.max(0).min(-1)
        distances = np.where((enter > 0) & (enter <= leave), enter, np.inf)
        distance = distances.min(1)
        labels = kinds[distances.argmin(1)]
        seen = distance < REACH
        distance = distance[seen]
        labels = labels[seen]
        distance += rng.normal(0, np.where(labels == HEDGE, 0.15, 0.01))
        labels[rng.random(len(labels)) < 0.02] = IGNORED
        points = np.column_stack([rays[seen] * distance[:, None], rng.random(len(labels))])
        return f"{index:06d}", points.astype(np.float32), labels


class _WithoutLabels(UnlabelledScans):
    def __init__(self, streets: SyntheticLidarseg, settings: Mapping[str, Any]) -> None:
        super().__init__(STREETS, settings)
        self.streets = streets

    def __len__(self) -> int:
        return len(self.streets)

    def output_names(self, method: str, dataset: Any) -> list[str]:
        return ["*.label"]

    def load(self, index: int) -> tuple[str, np.ndarray, Path]:
        name, points, _ = self.streets.load(index)
        return name, points, Path(f"{name}.label")


def _rays() -> np.ndarray:
    """Unit vectors. None is parallel to an axis, so their components can be divided by."""
    elevation = np.radians(np.linspace(-24, 2, BEAMS))[:, None]
    azimuth = (np.arange(RAYS_PER_BEAM) + 0.5) * 2 * np.pi / RAYS_PER_BEAM
    x = np.cos(elevation) * np.cos(azimuth)
    y = np.cos(elevation) * np.sin(azimuth)
    z = np.sin(elevation)
    return np.stack(np.broadcast_arrays(x, y, z), -1).reshape(-1, 3)


def _street(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The centres, sizes and labels of the boxes that make up a street along x."""
    kerbs = {side: rng.uniform(3.5, 6.5) for side in (-1, 1)}
    boxes: list[tuple[float, ...]] = [(0, 0, GROUND - 0.5, 100, 100, 1, ROAD)]
    boxes += [(0, side * (kerb + 25), GROUND, 100, 50, 0.3, SIDEWALK) for side, kerb in kerbs.items()]
    for label, (count, size, from_kerb) in OBJECTS.items():
        for side in rng.choice([-1, 1], count):
            length, width, height = size * rng.uniform(0.85, 1.15, 3)
            x = rng.uniform(-18, 18)
            y = side * (kerbs[side] + rng.uniform(*from_kerb))
            boxes.append((x, y, GROUND + height / 2, length, width, height, label))
    table = np.array(boxes)
    return table[:, :3], table[:, 3:6], table[:, 6].astype(np.int64)
