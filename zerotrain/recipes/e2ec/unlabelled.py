"""Pictures to predict on."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from zerotrain.perception.datasets.coco import CocoImage, read_picture
from zerotrain.perception.datasets.coco.pictures import PICTURE_SUFFIXES, upright_size
from zerotrain.perception.datasets.listing import files_in
from zerotrain.recipes.e2ec.samples import ContourDataset

log = logging.getLogger(__name__)


class _Unlabelled(ContourDataset):
    def use_classes(self, names: Sequence[str]) -> None:
        """With no COCO file to answer to, a class that has no id yet gets the next free one."""
        super().use_classes(names)
        new = [name for name in names if name not in self.categories.values()]
        if new and not self.loose:
            log.warning("The COCO file has no category for %s, so the results leave those out.", ", ".join(new))
        else:
            first_free = max(self.categories, default=0) + 1
            self.categories = self.categories | dict(enumerate(new, start=first_free))


class LoosePictures(_Unlabelled):
    """One picture, or those of a folder, numbered from 1 in the order of their names."""

    loose = True

    def __init__(self, inputs: Path, categories: Mapping[int, str], size: int | None, enlarge: bool = False) -> None:
        super().__init__(size, (), enlarge)
        self.paths = files_in(inputs, PICTURE_SUFFIXES, "picture")
        self.categories = dict(categories)

    def __len__(self) -> int:
        return len(self.paths)

    def named_inputs(self) -> list[tuple[str, Path]]:
        return [(path.name, path) for path in self.paths]

    def annotated_picture(self, index: int) -> tuple[Image.Image, CocoImage]:
        path = self.paths[index]
        width, height = upright_size(path)
        image = CocoImage(index + 1, path.name, height, width, [])
        return read_picture(path.parent, image), image


class WithoutLabels(_Unlabelled):
    """Another data set's pictures, with neither objects nor augmentation."""

    def __init__(self, source: Any, loose: bool = False) -> None:
        super().__init__(source.size, (), source.enlarge)
        self.source = source
        self.categories = source.categories
        self.loose = loose

    def __len__(self) -> int:
        return len(self.source)

    def annotated_picture(self, index: int) -> tuple[Image.Image, CocoImage]:
        picture, image = self.source.annotated_picture(index)
        return picture, replace(image, objects=[])
