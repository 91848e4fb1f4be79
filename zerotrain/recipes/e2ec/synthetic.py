"""Generated pictures of ellipses, boxes and stars, so that E2EC can be tried with no download."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from zerotrain.perception.datasets.coco import CocoImage, CocoObject, signed_area
from zerotrain.recipes.e2ec.samples import ContourDataset
from zerotrain.recipes.e2ec.unlabelled import LoosePictures, WithoutLabels

SHAPES = {1: "ellipse", 2: "box", 3: "star"}
PLACING_TRIES = 12
EMPTY_SHARE = 0.05
RADII = (0.2, 0.32)
SUPERSAMPLING = 4


def unit_shape(name: str, rng: np.random.Generator) -> np.ndarray:
    """A randomly turned and squeezed outline within the unit circle."""
    radii = {"ellipse": np.ones(32), "box": np.ones(4), "star": np.tile([1, 0.55], 5)}[name]
    points = radii * np.exp(2j * np.pi * (np.arange(len(radii)) + 0.5) / len(radii))
    points = (points.real + 1j * points.imag * rng.uniform(0.7, 1)) * np.exp(2j * np.pi * rng.random())
    return np.stack([points.real, points.imag], axis=1)


def coverage(outline: np.ndarray, side: int) -> Image.Image:
    """How much of each pixel the outline covers. Drawn directly, a polygon comes out half a pixel too fat."""
    mask = Image.new("L", (side * SUPERSAMPLING, side * SUPERSAMPLING))
    ImageDraw.Draw(mask).polygon((outline * SUPERSAMPLING).ravel().tolist(), fill=255)
    return mask.reduce(SUPERSAMPLING)


class SyntheticContours(ContourDataset):
    """Bright shapes on a dark, noisy ground. Colour says nothing about the class, and some pictures are empty."""

    def __init__(self, length: int = 1024, size: int = 64, seed: int = 0, augmentations: Sequence[str] = ()) -> None:
        super().__init__(size, augmentations)
        self.length = length
        self.side = size
        self.seed = seed
        self.categories = SHAPES

    @classmethod
    def for_inputs(cls, inputs: Path | None, **settings: Any) -> ContourDataset:
        """Picture files at this set's size, or with no `inputs` the generated pictures themselves."""
        generated = cls(**settings)
        if inputs is None:
            return WithoutLabels(generated, loose=True)
        return LoosePictures(inputs, SHAPES, generated.size)

    def __len__(self) -> int:
        return self.length

    def annotated_picture(self, index: int) -> tuple[Image.Image, CocoImage]:
        if not 0 <= index < self.length:
            raise IndexError(index)
        rng = np.random.default_rng([self.seed, index])
        ground = rng.integers(0, 60, size=3) + rng.integers(0, 40, size=(self.side, self.side, 3))
        picture = Image.fromarray(ground.astype(np.uint8))
        objects = []
        for centre, radius in self._free_discs(rng):
            category = int(rng.choice(list(SHAPES)))
            outline = centre + radius * unit_shape(SHAPES[category], rng)
            colour = tuple(rng.integers(120, 256, size=3).tolist())
            picture.paste(colour, mask=coverage(outline, self.side))
            objects.append(CocoObject(category, False, abs(signed_area(outline)), [outline], [outline]))
        return picture, CocoImage(index, f"{index:06d}", self.side, self.side, objects)

    def _free_discs(self, rng: np.random.Generator) -> list[tuple[np.ndarray, float]]:
        """Centres and radii of discs that lie on the picture and do not overlap."""
        discs: list[tuple[np.ndarray, float]] = []
        if rng.random() < EMPTY_SHARE:
            return discs
        for _ in range(PLACING_TRIES):
            radius = self.side * rng.uniform(*RADII)
            centre = rng.uniform(radius, self.side - radius, size=2)
            if all(np.linalg.norm(centre - other) > radius + reach for other, reach in discs):
                discs.append((centre, radius))
        return discs
