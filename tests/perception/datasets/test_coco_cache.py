"""The cache of COCO annotations gives what the file says, and is built once."""

import errno
import json
import multiprocessing
import os
import pickle
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO

from tests.perception.datasets.coco_files import box, odd_instances, read_instances, write_coco
from zerotrain.errors import InputError
from zerotrain.perception.datasets.coco import instances


@pytest.fixture
def parses(tmp_path, monkeypatch):
    """Counts how often an annotation file has been parsed, in this process and its forks."""
    log = tmp_path / "parses"
    parse = instances.parse_instances

    def counted(*arguments):
        with log.open("a") as file:
            file.write("x")
        return parse(*arguments)

    monkeypatch.setattr(instances, "parse_instances", counted)
    return lambda: len(log.read_text())


def content(file, folder):
    categories, images = read_instances(file, folder)
    return [
        (image.to_json(categories), [part.tolist() for item in image.objects for part in item.outlines])
        for image in images
    ]


@pytest.mark.parametrize("split", ["train", "val"])
def test_real_annotations_equal_those_of_pycocotools(samples, parses, split):
    file = samples("coco") / f"annotations/instances_{split}2017.json"
    folder = samples("coco") / f"{split}2017"
    oracle = COCO(file)
    for _ in range(2):
        categories, images = read_instances(file, folder)
        assert categories == {key: category["name"] for key, category in oracle.cats.items()}
        assert [(image.id, image.file_name, image.height, image.width) for image in images] == [
            (image["id"], image["file_name"], image["height"], image["width"]) for image in oracle.imgs.values()
        ]
        for image in images:
            for item, expected in zip(image.objects, oracle.imgToAnns[image.id], strict=True):
                keys = ("category_id", "iscrowd", "area", "segmentation")
                assert item.to_annotation() == {key: expected[key] for key in keys}
                outlines = [] if item.crowd else [part for part in expected["segmentation"] if len(part) >= 8]
                assert [part.ravel().tolist() for part in item.outlines] == outlines
    assert parses() == 1


@given(st.sampled_from([-0.0, -0.01, 655.35, 655.36, 0.125]) | st.floats(-9e4, 9e4))
def test_every_coordinate_keeps_its_bits(tmp_path_factory, value):
    given_file = odd_instances()
    polygon = [value, 0.07, 24.0, 4.0, 24.0, 24.0, 4.0, 24.0]
    given_file["annotations"][0]["segmentation"] = [polygon]
    (mask,) = read_instances(*write_coco(tmp_path_factory.mktemp("coco"), given_file))[1][0].objects[0].mask
    assert (mask.shape, mask.tobytes()) == ((4, 2), np.array(polygon).tobytes())


def test_of_several_processes_one_builds(tmp_path, parses):
    paths = write_coco(tmp_path)
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(3)

    def read():
        barrier.wait()
        assert [image.id for image in read_instances(*paths)[1]] == [10, 20, 30, 40, 50]

    processes = [context.Process(target=read) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert ([process.exitcode for process in processes], parses()) == ([0, 0, 0], 1)


def test_a_changed_file_of_the_same_size_is_parsed_again(tmp_path):
    file, folder = write_coco(tmp_path)
    assert content(file, folder)[0][1][0][0] == [4, 4]
    before = file.stat()
    file.write_text(file.read_text().replace(json.dumps(box(4, 4, 24, 24)), json.dumps(box(5, 5, 24, 24))))
    # The file system's clock may not have moved yet.
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))
    assert (file.stat().st_size, content(file, folder)[0][1][0][0]) == (before.st_size, [5, 5])


@pytest.mark.parametrize("suffix", [".safetensors", ".checksum"])
@pytest.mark.parametrize("damage", ["one bit", "cut", "removed"])
def test_a_damaged_cache_is_built_again(tmp_path, cache, parses, caplog, suffix, damage):
    paths = write_coco(tmp_path)
    expected = content(*paths)
    (path,) = cache.glob(f"coco/*{suffix}")
    whole = path.read_bytes()
    path.unlink()
    if damage != "removed":
        path.write_bytes(whole[:-3] + (b"" if damage == "cut" else bytes([whole[-3] ^ 1]) + whole[-2:]))
        assert path.read_bytes() != whole
    assert [content(*paths), content(*paths), parses()] == [expected, expected, 2]
    assert ("fails its checksum" in caplog.text) == ((suffix, damage) != (".safetensors", "removed"))


def test_pictures_are_looked_for_at_every_start(tmp_path):
    file, folder = write_coco(tmp_path)
    read_instances(file, folder)
    (folder / "grey.jpg").unlink()
    (folder / "grey.jpg").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"lacks 1 of the images .*grey\.jpg"):
        read_instances(file, folder)


def test_a_full_disk_is_explained_and_leaves_nothing(tmp_path, cache, monkeypatch):
    def write_some(path, _data):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    paths = write_coco(tmp_path)
    monkeypatch.setattr(Path, "write_bytes", write_some)
    with pytest.raises(InputError, match=r"instances_train2017\.json .*No space left.*ZEROTRAIN_CACHE"):
        read_instances(*paths)
    assert not list(cache.glob("coco/*.safetensors"))


def test_the_images_are_a_sequence_that_lies_in_the_mapped_file(tmp_path):
    _, images = read_instances(*write_coco(tmp_path))
    assert str(images.path) in [region.path for region in psutil.Process().memory_maps()]
    assert (len(images), images[-1].id, images[np.int64(1)].id) == (5, 50, 20)
    assert [image.id for image in images[3::-2]] == [40, 20]
    with pytest.raises(IndexError):
        images[5]
    images[0].objects[0].outlines[0][:] = 0
    sent = pickle.dumps(images)
    assert b"rgb.jpg" not in sent
    for same in (images, pickle.loads(sent)):
        assert same[0].objects[0].outlines[0].ravel().tolist() == box(4, 4, 24, 24)


def test_a_list_of_the_images_keeps_edits(tmp_path):
    images = list(read_instances(*write_coco(tmp_path))[1])
    images.sort(key=lambda image: -image.id)
    images[-1].objects.pop()
    assert [(image.id, len(image.objects)) for image in images] == [(50, 0), (40, 2), (30, 1), (20, 2), (10, 1)]
