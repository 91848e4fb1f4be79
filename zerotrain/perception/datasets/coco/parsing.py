"""Reads and checks a COCO instances file."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zerotrain.errors import InputError
from zerotrain.perception.datasets.coco.objects import CocoImage, pack_polygons, parse_object

LAYOUT = (
    "The data root should hold annotations/instances_train2017.json, annotations/instances_val2017.json, train2017/ "
    "and val2017/, as downloaded from cocodataset.org. Name it with --data-root; for another layout, also set the "
    "data set's `annotations` and `images`."
)


def parse_instances(
    file: Path, folder: Path, image_ids: Sequence[int] | None
) -> tuple[dict[int, str], list[CocoImage], str]:
    """The category names by rising id, the images, and a summary of what cannot be trained on."""
    content = _read_json(file)
    categories = {}
    for position, entry in enumerate(content["categories"]):
        with _blame(file, "categories", position):
            category = _integer(entry, "id")
            categories[category] = str(entry.get("name") or category)
    listed = _parse_images(file, content["images"])
    if unknown := [image_id for image_id in image_ids or () if image_id not in listed]:
        raise InputError(f"{file} lists no image with the id {unknown[0]!r}. Correct the data set's image_ids.")
    images = listed if image_ids is None else {image_id: listed[image_id] for image_id in image_ids}
    check_present(file, folder, (image.file_name for image in images.values()))

    left_out: Counter[str] = Counter()
    for position, entry in enumerate(content["annotations"]):
        with _blame(file, "annotations", position):
            image_id = _integer(entry, "image_id")
            if _integer(entry, "category_id") not in categories:
                raise ValueError(f"its category_id {entry['category_id']} is not among the categories")
            if image_id not in listed:
                left_out["annotations of unlisted images"] += 1
            elif (image := images.get(image_id)) and (item := parse_object(entry, image.height, image.width, left_out)):
                image.objects.append(item)

    summary = _summary(list(images.values()), left_out)
    if left_out and not any(image.objects for image in images.values()) and image_ids is None:
        raise InputError(f"{file} has no usable mask: {summary} Use a file with instance segmentations.")
    return dict(sorted(categories.items())), list(images.values()), summary


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {LAYOUT}") from None


def _read_json(file: Path) -> dict[str, list[Any]]:
    try:
        with reading(file):
            content = json.loads(file.read_bytes(), object_hook=pack_polygons)
    except ValueError as error:
        raise InputError(f"{file} is not whole, valid JSON ({error}). Download or export it again.") from None
    # The files of COCO's test sets have no annotations.
    content = {"annotations": [], **content} if isinstance(content, dict) else {}
    for key in ("images", "categories", "annotations"):
        if not isinstance(content.get(key), list) or (key != "annotations" and not content[key]):
            raise InputError(f"{file} is not a COCO instances file: it has no list of {key}. {LAYOUT}")
    return content


@contextmanager
def _blame(file: Path, section: str, position: int) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{file}, {section}[{position}]: {reason}. Correct or remove that entry.") from None


def _integer(entry: dict[str, Any], key: str) -> int:
    value = entry[key]
    if not isinstance(value, int | float) or value % 1:
        raise ValueError(f"its {key} must be a whole number, not {value!r}")
    return int(value)


def _parse_images(file: Path, entries: list[Any]) -> dict[int, CocoImage]:
    images = {}
    for position, entry in enumerate(entries):
        with _blame(file, "images", position):
            image_id, height, width = (_integer(entry, key) for key in ("id", "height", "width"))
            if image_id in images:
                raise ValueError(f"an earlier image has the same id, {image_id}")
            if min(height, width) < 1:
                raise ValueError(f"its size is {width} x {height}")
            # Labelling tools on Windows write backslashes.
            images[image_id] = CocoImage(image_id, str(entry["file_name"]).replace("\\", "/"), height, width, [])
    return images


def check_present(file: Path, folder: Path, names: Iterable[str]) -> None:
    if not folder.is_dir():
        raise InputError(f"The image folder {folder} does not exist. {LAYOUT}")
    # One listing is far quicker than a look-up for each picture. Only names with a path of their own need that.
    with reading(folder), os.scandir(folder) as entries:
        listed = {entry.name for entry in entries if entry.is_file()}
    if missing := [name for name in names if name not in listed and not (folder / name).is_file()]:
        raise InputError(
            f"{folder} lacks {len(missing)} of the images that {file} lists: {', '.join(missing[:3])}"
            f"{', ...' * (len(missing) > 3)}. Unpack the download again, or take them off the list."
        )


def _summary(images: list[CocoImage], left_out: Counter[str]) -> str:
    outlines = [sum(len(item.outlines) for item in image.objects) for image in images]
    reasons = ", ".join(f"{reason} ({count})" for reason, count in left_out.most_common()) or "nothing"
    return (
        f"{len(images)} images ({outlines.count(0)} of them background only) with {sum(outlines)} outlines. "
        f"Left out of training: {reasons}."
    )
