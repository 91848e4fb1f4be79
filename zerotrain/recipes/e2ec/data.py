"""The data set that makes E2EC's samples from COCO files, and the report on them that precedes training."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from zerotrain.errors import InputError
from zerotrain.perception.datasets.coco import CocoImage, clip, read_picture, signed_area
from zerotrain.perception.datasets.coco.instances import PackedImages, open_instances
from zerotrain.perception.datasets.coco.objects import ObjectCounts
from zerotrain.perception.datasets.coco.parsing import read_categories
from zerotrain.perception.datasets.held_out import refuse_shared
from zerotrain.recipes.e2ec.contours import MIN_AREA
from zerotrain.recipes.e2ec.samples import CROP_SIDES, ContourDataset
from zerotrain.recipes.e2ec.unlabelled import LoosePictures, WithoutLabels

log = logging.getLogger(__name__)

TEST_DEV = "annotations/image_info_test-dev2017.json"

_SURVEYED_IMAGES = 200


class CocoContours(ContourDataset):
    """COCO 2017 as downloaded, or other data in its format if `annotations` and `images` name paths under `root`.

    Pictures are scaled to a square of `size`, or else keep their own size. `image_ids` picks a subset.
    `crowds_as_objects` is for tools that mark every painted mask as a crowd. `enlarge` gives the authors' placing of
    a whole picture.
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
        crowds_as_objects: bool = False,
        enlarge: bool = False,
        published_targets: bool = True,
    ) -> None:
        if not published_targets:
            raise InputError("published_targets cannot be False: the target contours are always those. Remove the key.")
        super().__init__(size, augmentations, enlarge)
        self.split = split
        self.folder = Path(root).expanduser() / (f"{split}2017" if images is None else images)
        self.file = _annotation_file(root, split, annotations)
        self.images: Sequence[CocoImage]
        self.categories, self.images, self._summary = open_instances(
            self.file, self.folder, image_ids, crowds_as_objects
        )

    @classmethod
    def for_inputs(cls, inputs: Path | None, **settings: Any) -> ContourDataset:
        """The pictures of a split, of a COCO file that lies beside them, of a folder, or just one."""
        whole: dict[str, Any] = {"annotations": None, "images": None, "image_ids": None}
        if inputs is None:
            chosen = whole if settings.get("split") == "test" else {}
        elif inputs.suffix.lower() == ".json":
            chosen = whole | {"root": str(inputs.parent), "annotations": inputs.name, "images": "."}
        elif (inputs / TEST_DEV).is_file() or any((inputs / f"{split}2017").is_dir() for split in ("val", "test")):
            chosen = whole | {"root": str(inputs), "split": "test"}
        else:
            file = _annotation_file(settings["root"], settings.get("split", "train"), settings.get("annotations"))
            categories = read_categories(file) if file.is_file() else {}
            return LoosePictures(inputs, categories, settings.get("size"), settings.get("enlarge", False))
        return WithoutLabels(cls(**settings | chosen))

    def __len__(self) -> int:
        return len(self.images)

    def annotated_picture(self, index: int) -> tuple[Image.Image, CocoImage]:
        image = self.images[index]
        return read_picture(self.folder, image), image

    def sample_classes(self, index: int) -> set[str]:
        """The names of the classes that the picture teaches."""
        return {self.categories[item.category_id] for item in self.images[index].objects if item.outlines}

    def sample_size(self, index: int) -> float:
        """The picture's width over its height."""
        image = self.images[index]
        return image.width / image.height

    def use_classes(self, names: Sequence[str]) -> None:
        scored = self._object_counts().scored
        counts = {self.categories[category]: count for category, count in scored.items()}
        learned = set(names)
        unknown = {name: count for name, count in counts.items() if name not in learned}
        if unknown:
            found = f"{self.file} has objects of classes that the model does not know: {_listed(unknown)}."
            advice = f"Classes are matched by name, and the model's are {', '.join(names)}."
            if unknown == counts:
                raise InputError(f"{found} It has no others. {advice} Rename the file's categories to match.")
            log.warning("%s They are left out. %s", found, advice)
        super().use_classes(names)

    def check_held_out(self, training: Any) -> None:
        if isinstance(training, CocoContours) and self.folder.resolve() == training.folder.resolve():
            refuse_shared(self._pictures(), training._pictures(), may_repeat=self.split == training.split)

    def survey(self, training: bool) -> str:
        objects = self._object_counts()
        usable = objects.outlined if training else objects.scored
        names = set(self.class_names)
        counts = {name: usable[key] for key, name in self.categories.items()}
        known = {name: count for name, count in counts.items() if name in names}
        if not any(known.values()):
            raise InputError(_nothing_usable(self.file, self._summary, objects, training))
        lines = [f"{self.file}: {self._summary}", f"Objects per class: {_listed(known)}."]
        if unknown := {name: count for name, count in counts.items() if count and name not in names}:
            lines.append(f"Left out, since the model does not know their classes: {_listed(unknown)}.")
        if training:
            zoom = 1 / CROP_SIDES[0] if "crop" in self.augmentations else 1
            lines += _too_small(self.file, self.images, self.size, zoom)
        return "\n".join(lines)

    def _pictures(self) -> list[Path]:
        return [self.folder / image.file_name for image in self.images]

    def _object_counts(self) -> ObjectCounts:
        if isinstance(self.images, PackedImages):
            return self.images.object_counts()
        return ObjectCounts.of(self.images)


def _annotation_file(root: str, split: str, annotations: str | None) -> Path:
    folder = Path(root).expanduser()
    if annotations is None and split == "test":
        # A data set of one's own may follow COCO's names, and have labels for its test split.
        usual = (TEST_DEV, "annotations/instances_test2017.json")
        annotations = next((name for name in usual if (folder / name).is_file()), None)
        if annotations is None:
            raise InputError(
                f"{folder} lacks {TEST_DEV}, which lists COCO's test pictures. Unpack image_info_test2017.zip and "
                "test2017.zip from cocodataset.org there. To predict on other pictures, name their folder."
            )
    return folder / (annotations or f"annotations/instances_{split}2017.json")


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.items())


def _nothing_usable(file: Path, summary: str, objects: ObjectCounts, training: bool) -> str:
    """Why a file cannot teach or give a score, and the way out."""
    problem = f"{file} has no object to {'train on' if training else 'score'}: {summary}"
    if objects.crowds:
        return (
            f"{problem} If your labelling tool marks every painted mask with iscrowd=1, set crowds_as_objects=True in "
            "both data.train and data.val."
        )
    return f"{problem} Use a file in which objects are outlined."


def _too_small(file: Path, images: Sequence[CocoImage], size: int | None, zoom: float) -> list[str]:
    """A line on the outlines that are too small to be targets, if any are. A crop enlarges by up to `zoom`."""
    chosen = images[:: math.ceil(len(images) / _SURVEYED_IMAGES)]
    areas = [area for image in chosen for area in _areas(image, size)]
    if not any(area * zoom**2 > MIN_AREA for image in images for area in _areas(image, size)):
        raise InputError(
            f"{file} has no object to train on: no outline covers more than {MIN_AREA} pixels of the model's input. "
            "Coordinates must be in pixels, not in fractions of the picture. If they are, raise the data set's size."
        )
    small = sum(area <= MIN_AREA for area in areas)
    if small:
        return [
            f"In {len(chosen):,} evenly spread images, {small:,} of {len(areas):,} outlines cover at most {MIN_AREA} "
            "pixels of the model's input, and are left out unless a crop enlarges them."
        ]
    return []


def _areas(image: CocoImage, size: int | None) -> list[float]:
    """Of each outline, in the pixels of a canvas that shows the whole picture."""
    scale = size / max(image.width, image.height) if size else 1
    outlines = (clip(part, image.width, image.height) for item in image.objects for part in item.outlines)
    return [abs(signed_area(outline)) * scale**2 for outline in outlines]
