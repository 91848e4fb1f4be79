"""E2EC's samples and batches, and the data set that makes them from COCO files."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import Dataset

from zerotrain.errors import InputError
from zerotrain.perception.datasets.coco import CocoImage, map_instances, read_picture
from zerotrain.recipes.e2ec.augment import AUGMENTATIONS, CANVAS_MULTIPLE, make_canvas
from zerotrain.recipes.e2ec.contours import make_targets


class ContourDataset(Dataset[dict[str, Any]], ABC):
    """Turns annotated pictures into samples, which hold both the training targets and the metric's ground truth."""

    augmentations_off: frozenset[str] = frozenset()

    def __init__(self, size: int | None, augmentations: Sequence[str]) -> None:
        if size is not None and (size <= 0 or size % CANVAS_MULTIPLE):
            raise InputError(f"The data set's size must be a positive multiple of {CANVAS_MULTIPLE}, not {size}.")
        if not set(augmentations) <= set(AUGMENTATIONS):
            raise InputError(f"augmentations must be a list of names from {AUGMENTATIONS}, not {augmentations!r}.")
        if "crop" in augmentations and size is None:
            raise InputError("The crop augmentation needs the data set's size, such as size=512.")
        self.size, self.augmentations = size, tuple(augmentations)
        self.categories: dict[int, str] = {}

    @abstractmethod
    def annotated_picture(self, index: int) -> tuple[Image.Image, CocoImage]:
        """An RGB picture, and what is on it."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        picture, image = self.annotated_picture(index)
        rng = np.random.default_rng(np.random.randint(2**32))
        canvas = make_canvas(picture, self.size, set(self.augmentations) - self.augmentations_off, rng)
        labels = {category: label for label, category in enumerate(self.categories)}
        parts = [(labels[item.category_id], canvas.locate(part)) for item in image.objects for part in item.outlines]
        height, width, _ = canvas.pixels.shape
        return {
            "image": torch.from_numpy(canvas.pixels).permute(2, 0, 1),
            "origin": torch.tensor(canvas.origin, dtype=torch.float32),
            "pixel_size": torch.tensor(canvas.pixel_size, dtype=torch.float32),
            "size": torch.tensor(picture.size, dtype=torch.float32),
            "truth": image.to_json(self.categories),
            "targets": make_targets(parts, width, height),
        }

    def collate(self, samples: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Pads the images to one size, and lays all objects end to end."""
        images = [sample["image"] for sample in samples]
        height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
        targets = [sample["targets"] for sample in samples]
        return {
            "image": torch.stack([F.pad(i, (0, width - i.shape[2], 0, height - i.shape[1])) for i in images]),
            **{key: torch.stack([sample[key] for sample in samples]) for key in ("origin", "pixel_size", "size")},
            **{key: torch.cat([target[key] for target in targets]) for key in targets[0]},
            "counts": [len(target["labels"]) for target in targets],
            "classes": len(self.categories),
            "truth": [sample["truth"] for sample in samples],
        }


class CocoContours(ContourDataset):
    """COCO 2017 as downloaded, or other data in its format if `annotations` and `images` name paths under `root`.

    Pictures are scaled to a square of `size`, or else keep their own size. `image_ids` picks a subset.
    """

    def __init__(
        self,
        root: str,
        split: str = "train",
        size: int | None = None,
        augmentations: Sequence[str] = (),
        annotations: str | None = None,
        images: str | None = None,
        image_ids: Sequence[int] | None = None,
    ) -> None:
        super().__init__(size, augmentations)
        folder = Path(root).expanduser()
        self.folder = folder / (f"{split}2017" if images is None else images)
        file = folder / (annotations or f"annotations/instances_{split}2017.json")
        self.categories, self.images = map_instances(file, self.folder, image_ids)

    def __len__(self) -> int:
        return len(self.images)

    def annotated_picture(self, index: int) -> tuple[Image.Image, CocoImage]:
        image = self.images[index]
        return read_picture(self.folder, image), image
