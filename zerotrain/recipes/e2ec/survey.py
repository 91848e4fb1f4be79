"""The parts of the report on a COCO file that precedes training."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from zerotrain.errors import InputError
from zerotrain.perception.datasets.coco import CocoImage, clip, signed_area
from zerotrain.perception.datasets.coco.objects import Tally
from zerotrain.recipes.e2ec.contours import MIN_AREA

SURVEYED_IMAGES = 200


def listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.items())


def nothing_usable(file: Path, summary: str, tally: Tally, training: bool) -> str:
    """Why a file cannot teach or give a score, and the way out."""
    problem = f"{file} has no object to {'train on' if training else 'score'}: {summary}"
    if tally.crowds:
        return (
            f"{problem} If your labelling tool marks every painted mask with iscrowd=1, set crowds_as_objects=True in "
            "both data.train and data.val."
        )
    return f"{problem} Use a file in which objects are outlined."


def too_small(file: Path, images: Sequence[CocoImage], size: int | None, zoom: float) -> list[str]:
    """A line on the outlines that are too small to be targets, if any are. A crop enlarges by up to `zoom`."""
    spread = images[:: -(-len(images) // SURVEYED_IMAGES)]
    areas = [area for image in spread for area in _areas(image, size)]
    if not any(area * zoom**2 > MIN_AREA for image in images for area in _areas(image, size)):
        raise InputError(
            f"{file} has no object to train on: no outline covers more than {MIN_AREA} pixels of the model's input. "
            "Coordinates must be in pixels, not in fractions of the picture. If they are, raise the data set's size."
        )
    if small := sum(area <= MIN_AREA for area in areas):
        return [
            f"In {len(spread):,} evenly spread images, {small:,} of {len(areas):,} outlines cover at most {MIN_AREA} "
            "pixels of the model's input, and are left out unless a crop enlarges them."
        ]
    return []


def _areas(image: CocoImage, size: int | None) -> list[float]:
    """Of each outline, in the pixels of a canvas that shows the whole picture."""
    scale = size / max(image.width, image.height) if size else 1
    outlines = (clip(part, image.width, image.height) for item in image.objects for part in item.outlines)
    return [abs(signed_area(outline)) * scale**2 for outline in outlines]
