"""Reads and checks a COCO instances file."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import read_json
from zerotrain.perception.datasets.coco.objects import CocoImage, pack_polygons, parse_object
from zerotrain.perception.datasets.coco.pictures import find_picture, picture_path, upright_size
from zerotrain.perception.datasets.picture_files import SIZE_LIMIT, is_too_large
from zerotrain.perception.limits import COCO_FILE, MAX_CATEGORIES, MAX_CATEGORY_NAME, MAX_OBJECTS_IN_PICTURE
from zerotrain.utils.phrases import some

LAYOUT = (
    "The data root should hold annotations/instances_train2017.json, annotations/instances_val2017.json, train2017/ "
    "and val2017/, as downloaded from cocodataset.org. Name it with --data-root; for another layout, also set the "
    "data set's `annotations` and `images`."
)
# Some tools make an id from a UUID.
_LARGEST_ID = 2**128


def parse_instances(
    file: Path, folder: Path, image_ids: Sequence[int] | None, crowds_as_objects: bool = False
) -> tuple[dict[int, str], list[CocoImage], str]:
    """The category names by rising id, the images, and a summary of what cannot be trained on."""
    content = _read_json(file)
    categories = _parse_categories(file, content["categories"])
    listed = _parse_images(file, content["images"])
    if unknown := [image_id for image_id in image_ids or () if image_id not in listed]:
        raise InputError(f"{file} lists no image with the id {unknown[0]!r}. Correct the data set's image_ids.")
    images = listed if image_ids is None else {image_id: listed[image_id] for image_id in image_ids}
    check_present(file, folder, (image.file_name for image in images.values()))
    images = {image_id: image if image.width else _measured(folder, image) for image_id, image in images.items()}

    left_out: Counter[str] = Counter()
    for position, entry in enumerate(content["annotations"]):
        with _naming_entry(file, "annotations", position):
            image_id = _integer(entry, "image_id")
            if _integer(entry, "category_id") not in categories:
                raise ValueError(f"its category_id {entry['category_id']} is not among the categories")
            if crowds_as_objects:
                entry["iscrowd"] = 0
            if image_id not in listed:
                left_out["annotations of unlisted images"] += 1
                continue
            if image_id not in images:
                continue
            image = images[image_id]
            item = parse_object(entry, image.height, image.width, left_out)
            if item is not None:
                image.objects.append(item)
            if len(image.objects) > MAX_OBJECTS_IN_PICTURE:
                raise ValueError(f"its image has more than {MAX_OBJECTS_IN_PICTURE:,} objects, which is the limit")

    summary = _summary(list(images.values()), left_out)
    if left_out and not any(image.objects for image in images.values()) and image_ids is None:
        raise InputError(f"{file} has no usable mask: {summary} Use a file with instance segmentations.")
    return categories, list(images.values()), summary


def read_categories(file: Path) -> dict[int, str]:
    """The category names by rising id, whether or not the pictures are there."""
    return _parse_categories(file, _read_json(file)["categories"])


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {LAYOUT}") from None


def _read_json(file: Path) -> dict[str, list[Any]]:
    try:
        with reading(file):
            content = read_json(file, COCO_FILE, object_hook=pack_polygons)
    except ValueError as error:
        raise InputError(f"{file} is not whole, valid JSON ({error}). Download or export it again.") from None
    # The files of COCO's test sets have no annotations.
    content = {"annotations": [], **content} if isinstance(content, dict) else {}
    for key in ("images", "categories", "annotations"):
        if not isinstance(content.get(key), list) or (key != "annotations" and not content[key]):
            raise InputError(f"{file} is not a COCO instances file: it has no list of {key}. {LAYOUT}")
    return content


@contextmanager
def _naming_entry(file: Path, section: str, position: int) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{file}, {section}[{position}]: {reason}. Correct or remove that entry.") from None


def _integer(entry: dict[str, Any], key: str) -> int:
    value = entry[key]
    if not isinstance(value, int | float) or value % 1:
        raise ValueError(f"its {key} must be a whole number, not {value!r}")
    if abs(value) > _LARGEST_ID:
        raise ValueError(f"its {key} has more than 128 bits, which is the limit")
    return int(value)


def _parse_categories(file: Path, entries: list[Any]) -> dict[int, str]:
    """Of the categories that share a name, one keeps it, and the others are called `name (id N)`."""
    if len(entries) > MAX_CATEGORIES:
        raise InputError(f"{file} has {len(entries):,} categories, and the limit is {MAX_CATEGORIES:,}.")
    names: dict[int, str] = {}
    has_parent = {}
    for position, entry in enumerate(entries):
        with _naming_entry(file, "categories", position):
            category = _integer(entry, "id")
            name = _category_name(str(entry.get("name") or category))
            if names.setdefault(category, name) != name:
                raise ValueError(f"the earlier category {names[category]!r} has the same id, {category}")
            has_parent[category] = entry.get("supercategory") not in (None, "", "none")
    # Roboflow lists a parent with no objects first, often under the name of one of its children.
    parents_first = sorted(names, key=lambda key: (has_parent[key], key))
    keepers = {names[category]: category for category in parents_first}
    return {key: name if keepers[name] == key else f"{name} (id {key})" for key, name in sorted(names.items())}


def _category_name(given: str) -> str:
    # Encoding also refuses the half characters that JSON can spell, and that no log or result file could hold.
    if len(given.encode()) > MAX_CATEGORY_NAME:
        raise ValueError(f"its name has more than {MAX_CATEGORY_NAME:,} bytes, which is the limit")
    # Classes are matched by name, so two spellings that look the same must be the same.
    return unicodedata.normalize("NFC", given).strip()


def _parse_images(file: Path, entries: list[Any]) -> dict[int, CocoImage]:
    images = {}
    for position, entry in enumerate(entries):
        with _naming_entry(file, "images", position):
            image_id = _integer(entry, "id")
            sizes = [entry.get("height"), entry.get("width")]
            # Some tools know the size only of the pictures that were labelled.
            known = any(sizes) and None not in sizes
            height = _integer(entry, "height") if known else 0
            width = _integer(entry, "width") if known else 0
            if image_id in images:
                raise ValueError(f"an earlier image has the same id, {image_id}")
            if known and min(height, width) < 1:
                raise ValueError(f"its size is {width} x {height}")
            if is_too_large(width, height):
                raise ValueError(f"its size is {width} x {height}, and {SIZE_LIMIT}")
            # Labelling tools on Windows write backslashes.
            file_name = str(entry["file_name"]).replace("\\", "/")
            images[image_id] = CocoImage(image_id, file_name, height, width, [])
    return images


def _measured(folder: Path, image: CocoImage) -> CocoImage:
    width, height = upright_size(picture_path(folder, image))
    return replace(image, height=height, width=width)


def check_present(file: Path, folder: Path, names: Iterable[str]) -> None:
    if not folder.is_dir():
        raise InputError(f"The image folder {folder} does not exist. {LAYOUT}")
    # One listing is far quicker than a look-up for each picture. Only names with a path of their own need that.
    with reading(folder), os.scandir(folder) as entries:
        listed = {entry.name for entry in entries if entry.is_file()}
    names = list(names)
    found = {name: find_picture(folder, name) for name in names if name not in listed}
    if missing := [name for name, path in found.items() if path is None]:
        raise InputError(
            f"{folder} lacks {len(missing)} of the images that {file} lists: {some(missing, 3)}. No picture "
            "outside that folder is read. Unpack the download again, take them off the list, or set the data set's "
            "`images` to the folder that holds them."
        )
    if shortened := {name: path for name, path in found.items() if path != folder / name}:
        owners: dict[Path | None, str] = {folder / name: name for name in names if name not in shortened}
        for name, path in shortened.items():
            if owners.setdefault(path, name) != name:
                raise InputError(
                    f"{file} lists both {owners[path]} and {name}, but only one picture fits them: {path}. "
                    f"Put each into its own subfolder of {folder}, as those names have it."
                )


def _summary(images: list[CocoImage], left_out: Counter[str]) -> str:
    outlines = [sum(len(item.outlines) for item in image.objects) for image in images]
    reasons = ", ".join(f"{reason} ({count})" for reason, count in left_out.most_common()) or "nothing"
    return (
        f"{len(images)} images ({outlines.count(0)} of them background only) with {sum(outlines)} outlines. "
        f"Left out of training: {reasons}."
    )
