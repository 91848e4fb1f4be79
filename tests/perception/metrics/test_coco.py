import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.perception.datasets.coco_files import HEIGHT, WIDTH, box, read_instances, write_coco
from tests.perception.metrics.coco_replay import Replay
from zerotrain.perception.metrics.coco import MaskAP

CAR, CAT, TOOTHBRUSH = range(3)


def detections(*found):
    return {
        "labels": torch.tensor([label for label, _, _ in found], dtype=torch.long),
        "scores": torch.tensor([score for _, score, _ in found]),
        "contours": torch.tensor([corners for _, _, corners in found], dtype=torch.float32).view(-1, 4, 2),
    }


def truth_of(file, folder, image_ids=None):
    categories, images = read_instances(file, folder, image_ids)
    return {"truth": [image.to_json(categories) for image in images]}


def test_known_answer_and_a_result_file_that_pycocotools_scores_alike(samples, tmp_path, capsys):
    root = samples("coco")
    metric = MaskAP()
    file = root / "annotations/instances_val2017.json"
    batch = truth_of(file, root / "val2017")
    records = metric.process(Replay(root / "results/val2017_synthetic_segm.json").predict(batch), batch)
    scores = metric.compute(records)
    assert (scores["AP"], scores["AP50"]) == pytest.approx((0.407299, 0.726108), abs=1e-6)
    assert capsys.readouterr().out == ""

    metric.write(records, tmp_path)
    truth = COCO(file)
    reference = COCOeval(truth, truth.loadRes(str(tmp_path / "segm_results.json")), "segm")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert list(scores.values()) == pytest.approx(reference.stats[:9].tolist(), abs=1e-12)


def test_worked_example_with_a_crowd_and_an_empty_image(tmp_path):
    batch = truth_of(*write_coco(tmp_path), [10, 30, 50])
    metric = MaskAP()
    in_the_crowd = (TOOTHBRUSH, 0.9, box(32, 4, 40, 12))
    on_nothing = (TOOTHBRUSH, 0.8, box(0, 0, 9, 9))
    exact = (TOOTHBRUSH, 0.7, box(10, 8, 50, 40))
    # The larger part of the car is 624 / 1024 of it: a hit at IoU 0.5, 0.55 and 0.6 only.
    most_of_the_car = (CAR, 0.6, box(34, 20, 60, 44))
    predictions = [detections(in_the_crowd, most_of_the_car), detections(exact), detections(on_nothing)]
    records = metric.process(predictions, batch)
    scores = metric.compute(records)
    assert (scores["AP50"], scores["AP75"], scores["AP"]) == pytest.approx((0.75, 0.25, (0.5 + 0.3) / 2))
    assert "APl" not in scores

    metric.write(records, tmp_path / "results")
    written = json.loads((tmp_path / "results/segm_results.json").read_text())
    assert [(entry["image_id"], entry["category_id"]) for entry in written] == [(10, 90), (10, 3), (30, 90), (50, 90)]


@pytest.mark.parametrize("found", [[], [(CAT, 0.5, box(0, 0, 0, 0))], [(CAT, 0.5, box(0, np.nan, np.inf, 1))]])
def test_finding_nothing_scores_zero(tmp_path, found):
    batch = truth_of(*write_coco(tmp_path))
    metric = MaskAP()
    assert metric.compute(metric.process([detections(*found)] * 5, batch))["AP"] == 0


def test_images_with_no_objects_have_no_score(tmp_path):
    batch = truth_of(*write_coco(tmp_path), [50])
    metric = MaskAP()
    assert metric.compute(metric.process([detections()], batch)) == {}


@pytest.mark.parametrize("form", ["contours", "masks"])
def test_drawing_puts_the_picture_and_the_detection_in_the_same_place(tmp_path, form):
    # The canvas is the picture mirrored at half size, and the green patch is the box below.
    canvas = torch.zeros(1, 3, 32, 32)
    canvas[0, 1, 4:14, 17:27] = 1
    batch = truth_of(*write_coco(tmp_path), [50])
    batch |= {"image": canvas, "origin": torch.tensor([[64.0, 0]]), "pixel_size": torch.tensor([[-2.0, 2]])}
    found = detections((CAR, 0.9, box(10, 8, 30, 28)), (CAR, 0.1, box(40, 30, 60, 44)))
    if form == "masks":
        del found["contours"]
        found["masks"] = torch.zeros(2, HEIGHT, WIDTH, dtype=torch.bool)
        found["masks"][0, 8:28, 10:30] = found["masks"][1, 30:44, 40:60] = True
    MaskAP().draw([found], batch, tmp_path / "drawn")

    drawn = np.asarray(Image.open(tmp_path / "drawn/000000000050.png").convert("RGB"))
    for colour in ((0, 255, 0), (31, 119, 180)):
        rows, columns = (drawn == colour).all(axis=2).nonzero()
        assert [columns.min(), rows.min(), columns.max(), rows.max()] == pytest.approx([100, 80, 300, 280], abs=3)
