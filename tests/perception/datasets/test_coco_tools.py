"""COCO files as labelling tools write them."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as masks

from tests.perception.datasets.coco_files import HEIGHT, WIDTH, box, compressed, read_instances, uncompressed
from zerotrain.errors import InputError
from zerotrain.perception.datasets.coco import read_picture
from zerotrain.perception.datasets.coco.parsing import read_categories


def export(root, pictures, entries, annotations=(), categories=({"id": 0, "name": "nut"},)):
    """Each of `pictures` is as grey as its place in the list."""
    for grey, name in enumerate(pictures):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (WIDTH, HEIGHT), grey).save(root / name)
    images = [{"id": number, "width": WIDTH, "height": HEIGHT} | entry for number, entry in enumerate(entries)]
    content = {"images": images, "categories": categories, "annotations": annotations}
    (root / "result.json").write_text(json.dumps(content))
    return root / "result.json", root


@pytest.mark.parametrize(
    ("name", "grey"),
    [
        ("..\\..\\server\\uploads\\7\\a.png", 0),
        ("C:\\Users\\me\\a.png", 0),
        ("/data/upload/1/a.png", 0),
        ("/data/upload/day/a.png", 1),
        ("s3://bucket/day/a.png", 1),
        ("/data/local-files/?d=day/a.png", 1),
        ("/data/local-files/?d=day%5Ca.png", 1),
        ("https://example.org/upload/my%20caf%C3%A9.png", 2),
        ("https://example.org/a.png?signature=" + "x" * 400, 0),
        ("50%20off.png", 3),
    ],
)
def test_a_servers_path_leads_to_the_picture(tmp_path, name, grey):
    pictures = ["a.png", "day/a.png", "my café.png", "50%20off.png", "50 off.png"]
    (image,) = read_instances(*export(tmp_path, pictures, [{"file_name": name}]))[1]
    assert read_picture(tmp_path, image).getpixel((0, 0)) == (grey,) * 3


@pytest.mark.parametrize("other", ["a.png", "/upload/2/a.png"])
def test_two_paths_never_share_a_picture(tmp_path, other):
    with pytest.raises(InputError, match=rf"both {other} and /upload/1/a.png, but only one picture"):
        read_instances(*export(tmp_path, ["a.png"], [{"file_name": other}, {"file_name": "/upload/1/a.png"}]))


@pytest.mark.parametrize("sizes", [{}, {"width": None, "height": None}, {"width": 0, "height": 0}, {"width": WIDTH}])
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_a_missing_size_is_that_of_the_upright_picture(tmp_path, sizes, name):
    mask = {"image_id": 0, "category_id": 0, "segmentation": uncompressed(box(4, 4, 24, 24))}
    file, _ = export(tmp_path, [], [], [mask])
    file.write_text(json.dumps(json.loads(file.read_text()) | {"images": [{"id": 0, "file_name": name, **sizes}]}))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (HEIGHT, WIDTH)).save(tmp_path / name, exif=exif)
    (image,) = read_instances(file, tmp_path)[1]
    assert (image.width, image.height) == read_picture(tmp_path, image).size == (WIDTH, HEIGHT)
    assert len(image.objects[0].outlines) == 1


LEFT = box(4, 4, 24, 24)
RIGHT = box(34, 20, 60, 44)


@pytest.mark.parametrize(
    "runs",
    [
        [compressed(LEFT, RIGHT)],
        [compressed(LEFT), uncompressed(RIGHT)],
        {key: np.array(value, float).tolist() for key, value in uncompressed(LEFT, RIGHT).items()},
    ],
)
def test_runs_in_a_list_or_as_floats_give_the_same_mask(tmp_path, runs):
    mask = {"image_id": 0, "category_id": 0, "segmentation": runs}
    ((item,),) = [
        image.objects for image in read_instances(*export(tmp_path, ["a.png"], [{"file_name": "a.png"}], [mask]))[1]
    ]
    rle = item.mask if isinstance(item.mask["counts"], str) else masks.frPyObjects(item.mask, HEIGHT, WIDTH)
    np.testing.assert_array_equal(masks.decode(rle), masks.decode(compressed(LEFT, RIGHT)))
    assert len(item.outlines) == 2


def test_roboflows_parent_leaves_its_name_to_the_child(samples):
    names = read_categories(samples("exports/coco_roboflow") / "_annotations.coco.json")
    assert (len(set(names.values())), names[0], names[3]) == (11, "facade (id 0)", "facade")


def test_a_parent_is_known_wherever_it_stands_and_an_id_has_one_name(tmp_path):
    categories = [{"id": 1, "name": "nut", "supercategory": "nut"}, {"id": 2, "name": "nut", "supercategory": "none"}]
    file, _ = export(tmp_path, [], [{"file_name": "a.png"}], categories=categories)
    assert read_categories(file) == {1: "nut", 2: "nut (id 2)"}
    export(tmp_path, [], [{"file_name": "a.png"}], categories=[*categories, {"id": 1, "name": "bolt"}])
    with pytest.raises(InputError, match=r"categories\[2\]: the earlier category 'nut' has the same id"):
        read_categories(file)


def test_a_name_is_the_same_however_its_accents_and_spaces_were_typed(tmp_path):
    file, _ = export(tmp_path, [], [{"file_name": "a.png"}], categories=[{"id": 1, "name": "e\u0301crou "}])
    assert read_categories(file) == {1: "écrou"}
