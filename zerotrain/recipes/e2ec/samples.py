"""E2EC's samples and batches: pictures placed on the network's canvas, with its augmentations."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn import functional as F
from torch.utils.data import Dataset

from zerotrain.errors import InputError
from zerotrain.perception.datasets.coco import CocoImage
from zerotrain.perception.metrics.coco_drawing import Shape, draw_shapes
from zerotrain.recipes.e2ec.contours import make_targets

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
        side = original.max()
        if "crop" in active:
            side = side * rng.uniform(*CROP_SIDES)
        scaled = (original * size / side).round().clip(min=1).astype(int)
        if "crop" in active:
            corner = (scaled * rng.uniform(*CROP_CENTRES, size=2) - size / 2).round().astype(int)

    picture = picture.resize((scaled[0], scaled[1]), Image.Resampling.BILINEAR)
    picture = picture.crop((*corner, *corner + extent))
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


class ContourDataset(Dataset[dict[str, Any]], ABC):
    """Turns annotated pictures into samples, which hold both the training targets and the metric's ground truth."""

    augmentations_off: frozenset[str] = frozenset()
    # Whether no COCO file lists the pictures, so that the results need one written for them.
    loose = False
    _learned_names: list[str] | None = None

    def __init__(self, size: int | None, augmentations: Sequence[str], enlarge: bool = False) -> None:
        if size is not None and (size <= 0 or size % CANVAS_MULTIPLE):
            raise InputError(f"The data set's size must be a positive multiple of {CANVAS_MULTIPLE}, not {size}.")
        if not set(augmentations) <= set(AUGMENTATIONS):
            raise InputError(f"augmentations must be a list of names from {AUGMENTATIONS}, not {augmentations!r}.")
        if "crop" in augmentations and size is None:
            raise InputError("The crop augmentation needs the data set's size, such as size=512.")
        self.size = size
        self.augmentations = tuple(augmentations)
        self.enlarge = enlarge
        self.categories: dict[int, str] = {}

    @property
    def class_names(self) -> list[str]:
        return [name for _, name in self._label_table()]

    def use_classes(self, names: Sequence[str]) -> None:
        """From now on label i means `names[i]`, and objects of other classes are left out."""
        if not self.loose and not set(names) & set(self.categories.values()):
            raise InputError(
                f"The data set has none of the model's classes, which are matched by name. It has "
                f"{', '.join(self.categories.values())}, and the model has {', '.join(names)}."
            )
        self._learned_names = list(names)

    def for_evaluation(self) -> Self:
        copied = copy.copy(self)
        copied.augmentations = ()
        return copied

    @abstractmethod
    def annotated_picture(self, index: int) -> tuple[Image.Image, CocoImage]:
        """An RGB picture, and what is on it."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        picture, image = self.annotated_picture(index)
        rng = np.random.default_rng(np.random.randint(2**32))
        active = set(self.augmentations) - self.augmentations_off
        canvas = make_canvas(picture, self.size, active, rng, self.enlarge)
        table = self._label_table()
        labels = {category: label for label, (category, _) in enumerate(table)}
        image = replace(image, objects=[item for item in image.objects if item.category_id in labels])
        parts = [(labels[item.category_id], canvas.locate(part)) for item in image.objects for part in item.outlines]
        height, width, _ = canvas.pixels.shape
        return {
            "image": torch.from_numpy(canvas.pixels).permute(2, 0, 1),
            "origin": torch.tensor(canvas.origin, dtype=torch.float32),
            "pixel_size": torch.tensor(canvas.pixel_size, dtype=torch.float32),
            "size": torch.tensor(picture.size, dtype=torch.float32),
            "truth": image.to_json(table, self.loose),
            "targets": make_targets(parts, width, height),
        }

    def collate(self, samples: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Pads the images to one size, and lays all objects end to end."""
        images = [sample["image"] for sample in samples]
        height = max(image.shape[1] for image in images)
        width = max(image.shape[2] for image in images)
        padded = [F.pad(image, (0, width - image.shape[2], 0, height - image.shape[1])) for image in images]
        targets = [sample["targets"] for sample in samples]
        return {
            "image": torch.stack(padded),
            **{key: torch.stack([sample[key] for sample in samples]) for key in ("origin", "pixel_size", "size")},
            **{key: torch.cat([target[key] for target in targets]) for key in targets[0]},
            "counts": [len(target["labels"]) for target in targets],
            "canvases": [tuple(image.shape[1:]) for image in images],
            "classes": len(self.class_names),
            "truth": [sample["truth"] for sample in samples],
        }

    def output_names(self, method: str, dataset: Any) -> list[str]:
        return ["*.png"]

    def draw_batch(self, batch: dict[str, Any], folder: Path) -> None:
        """Writes `<image id>.png` for each canvas, with the contours that the model is taught."""
        names = self.class_names
        counts = batch["counts"]
        all_labels = batch["labels"].split(counts)
        all_contours = batch["contours"].split(counts)
        for truth, image, labels, contours in zip(
            batch["truth"], batch["image"], all_labels, all_contours, strict=True
        ):
            shapes = [
                Shape(label, names[label], contour) for label, contour in zip(labels.tolist(), contours, strict=True)
            ]
            height, width = image.shape[1:]
            path = folder / f"{json.loads(truth)['image']['id']:012d}.png"
            draw_shapes(path, image, (0, width, height, 0), (width, height), shapes)

    def _label_table(self) -> list[tuple[int | None, str]]:
        """Each label's category id and name. The id is None where this set lacks the class."""
        if self._learned_names is None or self._learned_names == list(self.categories.values()):
            return list(self.categories.items())
        ids = {name: category for category, name in self.categories.items()}
        return [(ids.get(name), name) for name in self._learned_names]
