"""Finds and reads pictures, whatever their colour mode and whichever machine's paths name them."""

import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from PIL import ExifTags, Image

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import inside
from zerotrain.perception.datasets.coco.objects import CocoImage
from zerotrain.perception.datasets.picture_files import open_picture

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = (5, 6, 7, 8)
_MOST_ENDS = 64


def find_picture(folder: Path, name: str) -> Path | None:
    """The file that a `file_name` means. Of a server's path or address, the longest end that is in `folder` counts."""
    for spelling in dict.fromkeys([name, unquote(name).replace("\\", "/"), unquote(name.partition("?")[0])]):
        # A server may name the file in the query, as in /local-files/?d=a.png.
        starts = [mark.end() for mark in re.finditer(r"/|[?&]\w+=", spelling)]
        for start in (0, *starts[-_MOST_ENDS:]):
            # A longer end may leave the folder where a shorter one does not.
            with suppress(InputError):
                path = inside(folder, spelling[start:], "An annotation")
                if os.path.isfile(path):  # noqa: PTH113 (`is_file` raises for a long address)
                    return path
    return None


def picture_path(folder: Path, image: CocoImage) -> Path:
    """Where the image's picture is, or should be."""
    return find_picture(folder, image.file_name) or inside(folder, image.file_name, f"The image {image.id}")


def upright_size(path: Path) -> tuple[int, int]:
    """The width and height that a viewer shows."""
    with open_picture(path) as stored:
        turned = stored.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        # Pillow itself turns a TIFF.
        if turned and stored.format != "TIFF":
            return stored.height, stored.width
        return stored.size


def read_picture(folder: Path, image: CocoImage) -> Image.Image:
    """The picture in RGB. Its EXIF rotation is applied, unless only the stored pixels have the annotated size."""
    path = picture_path(folder, image)
    size = (image.width, image.height)
    with open_picture(path) as stored:
        found = stored.size
        # A picture that no turn can make fit is not decoded.
        if sorted(found) == sorted(size):
            upright = _upright(stored)
            picture = upright if upright.size == size else stored
            found = picture.size
            if found == size:
                return _to_rgb(picture)
    raise InputError(
        f"{path} is {found[0]} x {found[1]}, but its annotations are for {image.width} x {image.height}. "
        "Use the original image, or scale the annotations with it."
    )


def _upright(stored: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes the other tags anew, and fails on one that has the wrong type."""
    # This turns a TIFF, and drops its tag.
    stored.load()
    orientation = stored.getexif().get(ExifTags.Base.Orientation, 1)
    transpose = _EXIF_TRANSPOSES.get(orientation)
    return stored if transpose is None else stored.transpose(transpose)


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I;16"):  # Pillow would clip 16-bit grey, not scale it.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    return picture.convert("RGB")
