"""Classes by name, the survey, and pictures with no labels."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO

from tests.perception.datasets.coco_files import HEIGHT, WIDTH, box, uncompressed, write_coco
from zerotrain.errors import InputError
from zerotrain.perception.metrics.coco import MaskAP
from zerotrain.recipes.e2ec import CocoContours, SyntheticContours

OUTLINES = {"nut": box(4, 4, 28, 28), "bolt": box(36, 20, 60, 44), "gear": box(30, 2, 50, 18)}

pytestmark = pytest.mark.usefixtures("cache")


def parts(root, ids, change=(), **settings):
    """The settings of a data set with one picture, which shows one object of each name in `ids`."""
    Image.new("RGB", (WIDTH, HEIGHT)).save(root / "a.png")
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": WIDTH, "height": HEIGHT}],
        "categories": [{"id": category, "name": name} for name, category in ids.items()],
        "annotations": [
            {"image_id": 1, "category_id": category, "segmentation": [OUTLINES[name]], **dict(change)}
            for name, category in ids.items()
        ],
    }
    name = f"{len(list(root.glob('*.json')))}.json"
    (root / name).write_text(json.dumps(content))
    return {"root": str(root), "annotations": name, "images": "."} | settings


def perfect(*names):
    """What a model says that has learned `names` as its labels, and sees one of each."""
    contours = torch.tensor([OUTLINES[name] for name in names]).view(-1, 4, 2).float()
    return {"labels": torch.arange(len(names)), "scores": torch.full([len(names)], 0.9), "contours": contours}


def records_of(dataset, found):
    return MaskAP().process([found] * len(dataset), dataset.collate([dataset[i] for i in range(len(dataset))]))


@pytest.mark.parametrize("ids", [{"nut": 0, "bolt": 1}, {"bolt": 0, "nut": 7}, {"bolt": 5}, {"gear": 1, "bolt": 2}])
def test_classes_are_matched_by_name_and_results_carry_the_files_ids(tmp_path, ids, caplog):
    dataset = CocoContours(**parts(tmp_path, ids))
    dataset.use_classes(["nut", "bolt"])
    dataset = pickle.loads(pickle.dumps(dataset))
    records = records_of(dataset, perfect("nut", "bolt"))
    assert MaskAP().compute(records)["AP"] == pytest.approx(1)
    assert [result["category_id"] for result in records[0]["results"]] == [ids[n] for n in ("nut", "bolt") if n in ids]
    batch = dataset.collate([dataset[0]])
    assert (dataset.class_names, batch["classes"]) == (["nut", "bolt"], 2)
    assert [dataset.class_names[label] for label in batch["labels"]] == [name for name in ids if name != "gear"]
    for report in (caplog.text, dataset.survey(training=False)):
        assert ("not know" in report and "gear (1)" in report) == ("gear" in ids)


def test_a_set_with_none_of_the_models_classes_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"0\.json has objects .* gear \(1\).* nut, bolt"):
        CocoContours(**parts(tmp_path, {"gear": 1})).use_classes(["nut", "bolt"])
    with pytest.raises(InputError, match="none of the model's classes"):
        SyntheticContours().use_classes(["nut", "bolt", "gear"])


def test_a_real_roboflow_export_is_surveyed(samples, tmp_path):
    shutil.copy(samples("exports/coco_roboflow") / "_annotations.coco.json", tmp_path)
    for image in json.loads((tmp_path / "_annotations.coco.json").read_text())["images"]:
        (tmp_path / image["file_name"]).touch()
    report = CocoContours(str(tmp_path), size=512, annotations="_annotations.coco.json", images=".").survey(False)
    assert "facade (id 0) (0), balcony-fence (328), car (52), facade (98)," in report and "window (1,999)" in report


def test_the_survey_and_the_samplers_see_what_trains_and_read_no_picture(tmp_path):
    _, folder = write_coco(tmp_path)
    dataset = CocoContours(str(tmp_path), size=32)
    shutil.rmtree(folder)
    assert [dataset.sample_classes(index) for index in range(5)] == [{"car"}, {"cat"}, {"toothbrush"}, {"cat"}, set()]
    assert dataset.sample_size(0) == 4 / 3
    report = dataset.survey(training=True)
    assert "car (1), cat (2), toothbrush (1)" in report and "crowds (2), empty segmentations (2)" in report
    assert "car (1), cat (3), toothbrush (1)" in dataset.survey(training=False)
    dataset.images = list(dataset.images)[:1]
    assert "car (1), cat (0), toothbrush (0)" in dataset.survey(training=True)


def test_masks_that_a_tool_marked_as_crowds_are_refused_or_trained_on(tmp_path):
    settings = parts(tmp_path, {"nut": 1}, {"iscrowd": 1, "segmentation": uncompressed(OUTLINES["nut"])})
    for training in (True, False):
        with pytest.raises(InputError, match=r"0\.json has no object.*crowds \(1\).*crowds_as_objects=True"):
            CocoContours(**settings).survey(training)
    dataset = CocoContours(**settings, crowds_as_objects=True)
    assert "nut (1)" in dataset.survey(training=True)
    assert dataset[0]["targets"]["cells"].tolist() == [[4, 4]]
    assert MaskAP().compute(records_of(dataset, perfect("nut")))["AP"] == pytest.approx(1)


def test_outlines_that_are_too_small_are_counted_and_cannot_be_all(tmp_path):
    assert "1 of 2 outlines cover at most 80" in CocoContours(**parts(tmp_path, {"nut": 1, "gear": 2}, size=32)).survey(
        True
    )
    with pytest.raises(InputError, match="not in fractions"):
        CocoContours(**parts(tmp_path, {"nut": 1}, {"segmentation": [box(0.1, 0.1, 0.9, 0.9)]})).survey(True)


def test_a_drawn_sample_shows_its_contour_where_the_flipped_canvas_has_it(tmp_path):
    dataset = CocoContours(**parts(tmp_path, {"nut": 1}, size=64, augmentations=["flip"]))
    np.random.seed(0)
    sample = next(sample for sample in (dataset[0] for _ in range(20)) if sample["pixel_size"][0] < 0)
    dataset.draw_batch(dataset.collate([sample]), tmp_path / "drawn")
    rows, columns = np.asarray(Image.open(tmp_path / "drawn/000000000001.png"))[..., :3].any(2).nonzero()
    assert [columns.min(), rows.min(), columns.max(), rows.max()] == pytest.approx([360, 40, 600, 280], abs=3)


@pytest.mark.parametrize("given", ["test", "root", "file"])
def test_results_of_test_dev_load_beside_its_image_info(tmp_path, given):
    settings = parts(tmp_path, {"bolt": 3, "nut": 90}, augmentations=["flip"], image_ids=[5])
    (tmp_path / "annotations").mkdir()
    info = tmp_path / ("info.json" if given == "file" else "annotations/image_info_test-dev2017.json")
    content = json.loads((tmp_path / "0.json").read_text())
    info.write_text(json.dumps({"info": {}, "images": content["images"], "categories": content["categories"]}))
    (tmp_path / "0.json").unlink()
    (tmp_path / "test2017").mkdir()
    shutil.copy(tmp_path / "a.png", tmp_path / "test2017")
    inputs = {"test": None, "root": tmp_path, "file": info}[given]
    dataset = CocoContours.for_inputs(inputs, **settings | ({"root": "absent"} if inputs else {"split": "test"}))
    dataset.use_classes(["nut", "bolt"])
    MaskAP().write(records_of(dataset, perfect("nut", "bolt")), tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["segm_results.json"]
    loaded = COCO(info).loadRes(str(tmp_path / "out/segm_results.json")).anns.values()
    found = [(item["image_id"], item["category_id"], item["bbox"].tolist()) for item in loaded]
    assert (found, dataset.augmentations) == ([(1, 90, [4, 4, 24, 24]), (1, 3, [36, 20, 24, 24])], ())


@pytest.mark.parametrize(
    ("in_file", "learned", "expected"),
    [
        ({"bolt": 3, "gear": 5}, ["nut", "bolt"], [(6, "nut"), (3, "bolt")]),
        ({"nut": 3, "bolt": 5}, None, [(3, "nut"), (5, "bolt")]),
        (None, ["nut", "bolt"], [(1, "nut"), (2, "bolt")]),
        (None, None, [(1, "class 1"), (2, "class 2")]),
    ],
)
def test_loose_pictures_get_a_coco_file_that_explains_their_results(tmp_path, in_file, learned, expected):
    folder = tmp_path / "photos"
    out = tmp_path / "out"
    folder.mkdir()
    exif = Image.Exif()
    exif[0x0112] = 8
    Image.new("RGB", (HEIGHT, WIDTH)).save(folder / "b $x$.JPG", exif=exif)
    Image.new("P", (96, 50)).save(folder / "café.png")
    for name in ("._a.jpg", "notes.txt"):
        (folder / name).touch()
    dataset = CocoContours.for_inputs(folder, **parts(tmp_path, in_file) if in_file else {"root": "absent"})
    if learned:
        dataset.use_classes(learned)
    MaskAP().write(records_of(dataset, perfect("nut", "bolt")), out)
    listing = COCO(out / "images.json")
    sizes = [(image["file_name"], image["width"], image["height"]) for image in listing.imgs.values()]
    assert sizes == [("b $x$.JPG", WIDTH, HEIGHT), ("café.png", 96, 50)]
    results = listing.loadRes(str(out / "segm_results.json")).imgToAnns[2]
    assert [(item["category_id"], listing.cats[item["category_id"]]["name"]) for item in results] == expected
    MaskAP().draw([perfect("nut")], dataset.collate([dataset[0]]), out)
    assert Image.open(out / "b $x$.JPG.png").size == (640, 480)


def test_validation_and_generated_pictures_come_without_their_labels(tmp_path):
    Image.new("RGB", (200, 100)).save(tmp_path / "one.png")
    for dataset in (
        CocoContours.for_inputs(None, **parts(tmp_path, {"nut": 1}, split="val", size=64)),
        SyntheticContours.for_inputs(None, length=1),
        SyntheticContours.for_inputs(tmp_path / "one.png", length=9),
    ):
        batch = dataset.collate([dataset[0]])
        assert (len(dataset), batch["counts"], batch["image"].shape) == (1, [0], (1, 3, 64, 64))
        assert json.loads(batch["truth"][0])["annotations"] == []


def test_inputs_with_no_pictures_are_explained(tmp_path):
    with pytest.raises(InputError, match="holds no picture"):
        CocoContours.for_inputs(tmp_path, root="absent")
    with pytest.raises(InputError, match=r"lacks annotations/image_info_test-dev2017\.json"):
        CocoContours.for_inputs(None, **parts(tmp_path, {"nut": 1}, split="test"))


def test_validation_shows_the_whole_picture_and_shares_none_with_training(tmp_path):
    settings = parts(tmp_path, {"nut": 1, "bolt": 2}, size=64)
    plain = CocoContours(**settings)
    val = CocoContours(**settings, split="val", augmentations=["crop", "flip", "colour"]).for_evaluation()
    for key in ("image", "origin", "pixel_size", "targets"):
        torch.testing.assert_close(val[0][key], plain[0][key])
    with pytest.raises(InputError, match=r"in data\.train too, such as .*a\.png"):
        val.check_held_out(plain)
    with pytest.raises(InputError, match="published_targets cannot be False"):
        CocoContours(**settings, published_targets=False)
