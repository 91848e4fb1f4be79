import json
import logging
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.perception.datasets.coco_files import (
    GREY,
    HEIGHT,
    WIDTH,
    box,
    compressed,
    odd_instances,
    read_instances,
    write_coco,
)
from zerotrain.errors import InputError
from zerotrain.perception.datasets.coco import open_instances, read_picture
from zerotrain.perception.datasets.coco.objects import CocoImage

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-5, 100) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.sampled_from(["size", "counts"]), inner),
)


def test_real_validation_file(samples):
    root = samples("coco")
    categories, images = read_instances(root / "annotations/instances_val2017.json", root / "val2017")
    objects = [item for image in images for item in image.objects]
    assert (len(categories), categories[90], len(images), len(objects)) == (80, "toothbrush", 50, 382)
    assert [item.outlines for item in objects if item.crowd] == [[]] * 5
    assert sum(isinstance(item.mask, list) and len(item.mask) > 1 for item in objects) == 22
    assert sum(not image.objects for image in images) == 2


def test_oddities_give_the_right_outlines_and_one_summary(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "zerotrain.perception.datasets.coco"):
        categories, images, summary = open_instances(*write_coco(tmp_path))
    assert list(categories) == [3, 17, 90]
    boxes = [
        sorted([*part.min(axis=0), *part.max(axis=0)] for item in image.objects for part in item.outlines)
        for image in images
    ]
    assert boxes == [
        [[4, 4, 24, 24], [34, 20, 60, 44]],
        [[4.5, 4.5, 23.5, 23.5], [34.5, 20.5, 59.5, 43.5]],
        [[10.5, 8.5, 49.5, 39.5]],
        [[10, 8, 50, 40]],
        [],
    ]
    (_building,) = caplog.messages
    assert summary.endswith(
        "5 images (1 of them background only) with 6 outlines. Left out of training: polygons of under 4 points (3), "
        "crowds (2), empty segmentations (2), polygons with no area (1), annotations of unlisted images (1)."
    )
    # The triangle is not trained on, but it is still part of the true mask.
    assert [len(polygon) for polygon in images[3].objects[0].mask] == [4, 3]


def test_every_colour_mode_reads_as_the_same_rgb(tmp_path):
    file, folder = write_coco(tmp_path)
    for image in read_instances(file, folder)[1]:
        np.testing.assert_array_equal(read_picture(folder, image), np.full((HEIGHT, WIDTH, 3), GREY))


@pytest.mark.parametrize("annotated_upright", [True, False])
def test_exif_rotation_follows_the_annotated_size(tmp_path, annotated_upright):
    file, folder = write_coco(tmp_path)
    expected = np.random.default_rng(0).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(expected) if annotated_upright else expected).save(folder / "deep.png", exif=exif)
    np.testing.assert_array_equal(read_picture(folder, read_instances(file, folder, [40])[1][0]), expected)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_exif_orientation_is_read_as_pillow_shows_it(tmp_path, suffix, orientation):
    path = tmp_path / f"a{suffix}"
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)).save(path, exif=exif)
    with Image.open(path) as stored:
        shown = ImageOps.exif_transpose(stored)
    np.testing.assert_array_equal(read_picture(tmp_path, CocoImage(1, path.name, shown.height, shown.width, [])), shown)


def test_another_exif_tag_of_the_wrong_type_does_not_matter(tmp_path):
    upright = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    exif[0x010F] = "camera"
    # The maker's name stands under the tag of the resolution's unit, which is a number.
    tags = exif.tobytes().replace(b"\x01\x0f", b"\x01\x28")
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.png", exif=tags)
    np.testing.assert_array_equal(read_picture(tmp_path, CocoImage(1, "a.png", 6, 8, [])), upright)


def test_missing_images_are_named_before_training(tmp_path):
    file, folder = write_coco(tmp_path)
    (folder / "grey.jpg").unlink()
    with pytest.raises(InputError, match=r"lacks 1 of the images .*grey\.jpg"):
        read_instances(file, folder)
    assert [image.id for image in read_instances(file, folder, [30, 10])[1]] == [30, 10]
    with pytest.raises(InputError, match="no image with the id 11"):
        read_instances(file, folder, [11])


@pytest.mark.parametrize("kept", [0, 0.3, 0.95])
@pytest.mark.parametrize("image_id", [10, 40])
def test_a_cut_image_is_named(tmp_path, image_id, kept):
    file, folder = write_coco(tmp_path)
    (image,) = read_instances(file, folder, [image_id])[1]
    path = folder / image.file_name
    Image.fromarray(np.random.default_rng(0).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=re.escape(f"Cannot read the image {path}")):
        read_picture(folder, image)


def test_a_resized_image_is_refused(tmp_path):
    file, folder = write_coco(tmp_path)
    Image.new("RGB", (32, 24)).save(folder / "rgb.jpg")
    with pytest.raises(InputError, match=r"rgb\.jpg is 32 x 24, but its annotations are for 64 x 48"):
        read_picture(folder, read_instances(file, folder)[1][0])


@pytest.mark.parametrize(
    ("section", "change", "reason"),
    [
        ("annotations", {"category_id": 4}, "category_id 4 is not among"),
        ("annotations", {"image_id": "10"}, "image_id must be a whole number"),
        ("annotations", {"iscrowd": "0"}, "iscrowd must be 0 or 1"),
        ("annotations", {"segmentation": box(1, 1, 9, 9)}, "a list of polygons"),
        ("annotations", {"segmentation": [box(1, 1, 9, 9)[:-1]]}, "a list of polygons"),
        ("annotations", {"segmentation": [box(1, 1, 9, float("nan"))]}, "a list of polygons"),
        ("annotations", {"segmentation": {"size": [WIDTH, HEIGHT], "counts": [3072]}}, "its RLE has size"),
        ("annotations", {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [5, 5]}}, "do not cover"),
        ("annotations", {"segmentation": {"size": [HEIGHT, WIDTH], "counts": "55"}}, "do not cover"),
        ("annotations", {"segmentation": {"counts": compressed(box(1, 1, 9, 9))["counts"]}}, "it has no 'size'"),
        ("images", {"id": 10}, "same id"),
        ("images", {"width": 0}, "its size is 0 x 48"),
    ],
)
def test_a_malformed_entry_is_named(tmp_path, section, change, reason):
    instances = odd_instances()
    instances[section][1].update(change)
    with pytest.raises(InputError, match=rf"instances_train2017\.json, {section}\[1\]: .*{reason}"):
        read_instances(*write_coco(tmp_path, instances))


@given(key=st.sampled_from(["segmentation", "iscrowd", "area", "category_id", "image_id"]), value=JSON_VALUES)
def test_any_value_is_read_or_blamed_on_its_entry(tmp_path_factory, key, value):
    instances = odd_instances()
    instances["annotations"][1][key] = value
    try:
        _, images = read_instances(*write_coco(tmp_path_factory.mktemp("coco"), instances))
    except InputError as error:
        assert "annotations[1]" in str(error)
    else:
        assert len(images[0].objects[0].outlines) == 2


def test_the_wrong_file_or_folder_is_explained(tmp_path):
    file, folder = write_coco(tmp_path)
    with pytest.raises(InputError, match=r"val2017 does not exist.*--data-root"):
        read_instances(file, tmp_path / "val2017")
    with pytest.raises(InputError, match=r"Cannot read .*none\.json.*--data-root"):
        read_instances(tmp_path / "none.json", folder)
    boxes_only = odd_instances()
    for annotation in boxes_only["annotations"]:
        del annotation["segmentation"]
    for text, reason in [
        (file.read_text()[:-9], "not whole, valid JSON"),
        ("[]", "no list of images"),
        (json.dumps({**odd_instances(), "categories": []}), "no list of categories"),
        (json.dumps(boxes_only), "no usable mask"),
    ]:
        file.write_text(text)
        with pytest.raises(InputError, match=reason):
            read_instances(file, folder)


def test_a_test_set_file_saved_on_windows(tmp_path):
    file, _ = write_coco(tmp_path)
    image = {"id": 1, "file_name": "train2017\\rgb.jpg", "height": 48.0, "width": 64.0}
    file.write_text(json.dumps({"images": [image], "categories": [{"id": 0, "name": "café"}]}), encoding="utf-8-sig")
    categories, (read,) = read_instances(file, tmp_path)
    assert (categories, read.objects, read_picture(tmp_path, read).size) == ({0: "café"}, [], (WIDTH, HEIGHT))
