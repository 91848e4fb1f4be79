"""Places a picture on the network's canvas, with E2EC's augmentations."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

AUGMENTATIONS = ("crop", "flip", "colour", "lighting")
CANVAS_MULTIPLE = 32
CROP_SIDES = (0.6, 1.4)
CROP_CENTRES = (0.25, 0.75)
COLOUR_JITTER = 0.4
LIGHTING_STD = 0.1
LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)
# The principal components of ImageNet's RGB values, a row each.
LIGHT_STRENGTHS = np.array([0.2175, 0.0188, 0.0045])
LIGHT_COLOURS = np.array([[-0.5675, -0.5808, -0.5836], [0.7192, -0.0045, -0.6948], [0.4009, -0.8140, 0.4203]])


@dataclass(frozen=True)
class Canvas:
    """RGB `pixels` (H, W, 3) from 0 to 1. Their point (x, y) shows the picture's `origin + (x, y) * pixel_size`."""

    pixels: np.ndarray
    origin: np.ndarray
    pixel_size: np.ndarray

    def locate(self, points: np.ndarray) -> np.ndarray:
        """Where points of the picture lie on the canvas."""
        return (points - self.origin) / self.pixel_size


def make_canvas(
    picture: Image.Image, size: int | None, active: Collection[str], rng: np.random.Generator, enlarge: bool = False
) -> Canvas:
    """A square of `size` that shows the whole picture or a random crop.

    With no `size`, the picture is only padded. `enlarge` instead scales it to the canvas's width, and centres it.
    """
    original = np.array(picture.size)
    scaled = original
    corner = np.zeros(2, dtype=int)
    if size is None and enlarge:
        extent = (original // CANVAS_MULTIPLE + 1) * CANVAS_MULTIPLE
        scaled = (original * extent[0] / original[0]).round().astype(int)
        corner = (scaled - extent) // 2
    elif size is None:
        extent = -(-original // CANVAS_MULTIPLE) * CANVAS_MULTIPLE
    else:
        extent = np.array([size, size])
        side = original.max() * (rng.uniform(*CROP_SIDES) if "crop" in active else 1)
        scaled = (original * size / side).round().clip(min=1).astype(int)
        if "crop" in active:
            corner = (scaled * rng.uniform(*CROP_CENTRES, size=2) - size / 2).round().astype(int)

    picture = picture.resize((scaled[0], scaled[1]), Image.Resampling.BILINEAR).crop((*corner, *corner + extent))
    pixel_size = original / scaled
    origin = corner * pixel_size
    if "flip" in active and rng.random() < 0.5:
        picture = ImageOps.mirror(picture)
        origin[0] += extent[0] * pixel_size[0]
        pixel_size[0] *= -1

    pixels = np.asarray(picture, dtype=np.float32) / 255
    if "colour" in active:
        pixels = jitter_colour(pixels, rng)
    if "lighting" in active:
        pixels += (rng.normal(0, LIGHTING_STD, size=3) * LIGHT_STRENGTHS) @ LIGHT_COLOURS
    return Canvas(pixels, origin, pixel_size)


def jitter_colour(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Brightness, contrast and saturation in a random order: blends with black, the mean grey and each pixel's grey."""
    grey = (pixels @ LUMA)[..., None]
    bases = (0.0, grey.mean(), grey)
    for index in rng.permutation(len(bases)):
        factor = 1 + rng.uniform(-COLOUR_JITTER, COLOUR_JITTER)
        pixels = factor * pixels + (1 - factor) * bases[index]
    return pixels
