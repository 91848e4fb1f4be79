"""Reads an annotated picture, whatever its colour mode."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from zerotrain.errors import InputError
from zerotrain.perception.datasets.coco.objects import CocoImage


def read_picture(folder: Path, image: CocoImage) -> Image.Image:
    """The picture in RGB. Its EXIF rotation is applied, unless only the stored pixels have the annotated size."""
    path, size = folder / image.file_name, (image.width, image.height)
    try:
        with Image.open(path) as stored:
            upright = ImageOps.exif_transpose(stored)
            picture = _to_rgb(upright if upright.size == size else stored)
    except (OSError, SyntaxError, ValueError) as error:  # Pillow raises SyntaxError for some damaged files.
        raise InputError(f"Cannot read the image {path}: {error}. Replace it with a whole copy.") from None
    if picture.size != size:
        raise InputError(
            f"{path} is {picture.width} x {picture.height}, but its annotations are for {image.width} x "
            f"{image.height}. Use the original image, or scale the annotations with it."
        )
    return picture


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I;16"):  # Pillow would clip 16-bit grey, not scale it.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    return picture.convert("RGB")
