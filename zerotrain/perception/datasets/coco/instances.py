"""Opens a COCO instances file by way of the cache, so that it is parsed only once."""

import logging
from collections.abc import Sequence
from pathlib import Path

from zerotrain.errors import InputError
from zerotrain.perception.datasets.coco.objects import CocoImage
from zerotrain.perception.datasets.coco.packed import PackedImages, write_packed
from zerotrain.perception.datasets.coco.parsing import LAYOUT as LAYOUT
from zerotrain.perception.datasets.coco.parsing import check_present, parse_instances, reading
from zerotrain.utils.cache import built_and_checked, cache_dir, stamps
from zerotrain.utils.malloc import give_back_freed_pages

log = logging.getLogger(__name__)

# Raise it when parsing gives another result, or the packed file gets another layout.
_CACHE_VERSION = 3


def map_instances(
    file: Path, folder: Path, image_ids: Sequence[int] | None = None
) -> tuple[dict[int, str], Sequence[CocoImage]]:
    """The category names by rising id, and the images (all, or those of `image_ids`), which must be in `folder`.

    The images stay in a file that all processes share, and each access gives a new copy of one. Logs one summary of
    what cannot be trained on.
    """
    categories, images, summary = open_instances(file, folder, image_ids)
    log.info("%s: %s", file, summary)
    return categories, images


def open_instances(
    file: Path, folder: Path, image_ids: Sequence[int] | None = None, crowds_as_objects: bool = False
) -> tuple[dict[int, str], PackedImages, str]:
    """As `map_instances`, but the summary is returned."""

    def build(path: Path) -> None:
        log.info("Reading %s, once, into %s", file, path.parent)
        write_packed(path, *parse_instances(file, folder, image_ids, crowds_as_objects))
        # glibc would keep the freed polygons' pages, half a gigabyte for train2017, until the run ends.
        give_back_freed_pages()

    with reading(file):
        chosen = None if image_ids is None else list(image_ids)
        # The pictures give the sizes that the file leaves out.
        identity = _CACHE_VERSION, stamps([file]), str(folder.resolve()), chosen, crowds_as_objects
    try:
        images = PackedImages(built_and_checked("coco", identity, ".safetensors", build))
    except OSError as error:
        raise InputError(
            f"Cannot keep the annotations of {file} in {cache_dir('coco')}: {error.strerror or error}. "
            "Make room, or set ZEROTRAIN_CACHE to a writable folder."
        ) from None
    categories, file_names, summary = images.overview()
    check_present(file, folder, file_names)
    return categories, images, summary


def read_instances(
    file: Path, folder: Path, image_ids: Sequence[int] | None = None
) -> tuple[dict[int, str], list[CocoImage]]:
    """As `map_instances`, but the images are a list in this process's own memory, which the caller may edit."""
    categories, images = map_instances(file, folder, image_ids)
    return categories, list(images)
