import tarfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread

from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti import Kitti, SyntheticKitti
from zerotrain.perception.datasets.kitti.labels import Objects
from zerotrain.perception.metrics.kitti import KittiAP, score_folders
from zerotrain.perception.metrics.kitti.protocol import average_precisions
from zerotrain.perception.ops.boxes import Detections


def row(place, *, pixels=60, occlusion=0, truncation=0, score=0.0, slide=0.0):
    """An object that overlaps only those at the same place. Sliding it by s leaves an IoU of (1 - s) / (1 + s)."""
    left = 100 * (3 * place + slide)
    return [truncation, occlusion, 0, left, 0, left + 100, pixels, 1.5, 1.6, 4, left / 25, 1.7, 20, 0, score]


def objects(*entries):
    return Objects.of([name for name, _ in entries], [values for _, values in entries])


def with_fifty_found(labels, detections, name="Car"):
    """The scores of one frame beside another that holds 50 perfect detections of score 0.5."""
    easy = objects(*[(name, row(place, score=0.5)) for place in range(50)])
    return average_precisions([(easy, easy), (objects(*labels), objects(*detections))], [name])


def perfect(batch):
    pairs = zip(batch["boxes"], batch["labels"], strict=True)
    return [Detections(boxes, torch.linspace(0.9, 0.5, len(boxes)), labels) for boxes, labels in pairs]


def test_it_reproduces_the_published_scores_of_point_gnn(samples, tmp_path):
    with tarfile.open(samples("kitti_eval") / "val_labels_and_pointgnn_car.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    scores = score_folders(tmp_path / "label_2", tmp_path / "pred")
    found = [scores[f"Car/3d/{level}/R40"] for level in ("easy", "moderate", "hard")]
    assert found == pytest.approx([90.8509, 82.2949, 77.7184], abs=1e-3)
    assert scores["Cyclist/bev/hard/R11"] == 0


@given(st.integers(1, 60))
def test_few_objects_cap_the_score_of_perfect_detections(count):
    cars = objects(*[("Car", row(place, score=place)) for place in range(count)])
    scores = average_precisions([(cars, cars)], ["Car"])
    samples = min(count, 41)
    for view in ("2d", "bev", "3d"):
        assert scores[f"Car/{view}/easy/R40"] == pytest.approx(100 * (samples - 1) / 40)
        assert scores[f"Car/{view}/easy/R11"] == pytest.approx(100 * len(range(0, samples, 4)) / 11)
        assert scores[f"Car/{view}/easy/recall"] == 100


@pytest.mark.parametrize(
    ("name", "labels", "detections", "precision"),
    [
        ("Car", [], [("Car", row(0, score=1))], 50 / 51),
        ("Car", [], [("Car", row(0, score=0.1))], 1),
        ("Car", [], [("Car", row(0, score=1, pixels=24))], 1),
        ("Car", [], [("Cyclist", row(0, score=1))], 1),
        ("Car", [("Van", row(0))], [("Car", row(0, score=1))], 1),
        ("Car", [("Truck", row(0))], [("Car", row(0, score=1))], 50 / 51),
        ("Car", [("Car", row(0, occlusion=2))], [("Car", row(0, score=1))], 1),
        ("Car", [("Car", row(0))], [("Car", row(0, score=0.5))] * 2, 51 / 52),
        ("Pedestrian", [("Person_sitting", row(0))], [("Pedestrian", row(0, score=1))], 1),
        ("Cyclist", [("Pedestrian", row(0))], [("Cyclist", row(0, score=1))], 50 / 51),
    ],
)
def test_what_is_a_false_positive(name, labels, detections, precision):
    assert with_fifty_found(labels, detections, name)[f"{name}/3d/moderate/R40"] == pytest.approx(100 * precision)


@pytest.mark.parametrize(
    ("label", "counts"),
    [
        (dict(pixels=41, truncation=0.15), [True, True, True]),
        (dict(pixels=40), [False, True, True]),
        (dict(occlusion=1, truncation=0.3), [False, True, True]),
        (dict(occlusion=2), [False, False, True]),
        (dict(truncation=0.5), [False, False, True]),
        (dict(pixels=25), [False, False, False]),
        (dict(occlusion=3), [False, False, False]),
    ],
)
def test_at_which_difficulties_an_object_is_missed(label, counts):
    scores = with_fifty_found([("Car", row(0, **label))], [])
    assert [scores[f"Car/3d/{level}/recall"] < 100 for level in ("easy", "moderate", "hard")] == counts


@pytest.mark.parametrize(("name", "threshold"), [("Car", 0.7), ("Pedestrian", 0.5), ("Cyclist", 0.5)])
@pytest.mark.parametrize("margin", [-0.01, 0.01])
def test_each_class_has_its_overlap(name, threshold, margin):
    iou = threshold + margin
    scores = with_fifty_found([(name, row(0))], [(name, row(0, slide=(1 - iou) / (1 + iou)))], name)
    assert [scores[f"{name}/{view}/easy/recall"] == 100 for view in ("2d", "bev", "3d")] == [margin > 0] * 3


def test_dont_care_absorbs_a_detection_in_the_image_only():
    region = [-1, -1, -10, 0, 0, 500, 300, -1, -1, -1, -1000, -1000, -1000, -10, 0]
    scores = with_fifty_found([("DontCare", region)], [("Car", row(0, score=1))])
    assert (scores["Car/2d/easy/R40"], scores["Car/bev/easy/R40"]) == pytest.approx((100, 100 * 50 / 51))


def test_true_boxes_of_real_frames_are_all_found_and_result_files_score_the_same(samples, tmp_path):
    data = Kitti(samples("kitti"), classes=["Car", "Pedestrian", "Cyclist"])
    batch = data.collate([data[index] for index in range(len(data))])
    metric = KittiAP()
    records = metric.process(perfect(batch), batch)
    scores = metric.compute(records)
    assert {value for key, value in scores.items() if key.endswith("3d/moderate/recall")} == {100}
    assert scores["Car/2d/moderate/R40"] == scores["Car/3d/moderate/R40"] == pytest.approx(100 * (11 - 1) / 40)

    metric.write(records, tmp_path / "results")
    assert score_folders(samples("kitti") / "training/label_2", tmp_path / "results") == pytest.approx(scores)


@pytest.mark.parametrize("count", [0, 3])
def test_pictures_and_result_files_are_named_by_frame(tmp_path, count):
    data = SyntheticKitti(objects=count)
    metric = KittiAP()
    batch = data.collate([data[7]])
    records = metric.process(perfect(batch), batch)
    metric.write(records, tmp_path)
    metric.draw(perfect(batch), batch, tmp_path)

    assert len((tmp_path / "000007.txt").read_text().splitlines()) == count
    assert metric.compute(records)["Car/3d/hard/recall"] == (100 if count else 0)
    above_legend = imread(tmp_path / "000007.png")[:-80]
    assert (above_legend[..., 0] - above_legend[..., 2] > 0.5).any() == bool(count)


def test_folders_that_do_not_fit_are_named(tmp_path, caplog):
    labels = tmp_path / "labels"
    results = tmp_path / "results"
    labels.mkdir()
    for name in ("000001.txt", "000002.txt"):
        (labels / name).write_text("Car " + " ".join(map(str, np.array(row(0))[:14])))
    with pytest.raises(InputError, match="results is not a folder"):
        score_folders(labels, results)
    results.mkdir()
    with pytest.raises(InputError, match=r"results holds no \.txt file"):
        score_folders(labels, results)
    (results / "000001.txt").write_text("\n")
    assert score_folders(labels, results)["Car/3d/easy/R40"] == 0
    assert "1 of the 2 frames have no result file" in caplog.text
    (results / "000003.txt").touch()
    with pytest.raises(InputError, match=r"000003\.txt has no label file"):
        score_folders(labels, results)


@pytest.mark.parametrize(("folder", "has_camera"), [("training/label_2", True), ("labels", False)])
def test_a_frame_with_no_result_file_counts_as_empty(tmp_path, folder, has_camera):
    line = "Car " + " ".join(map(str, np.array(row(0))[:14])) if has_camera else "9 0 -1 4 2 1.5 0 Car"
    labels = tmp_path / folder
    for path in (labels, tmp_path / "found", tmp_path / "ImageSets"):
        path.mkdir(parents=True)
    for frame in range(8):
        (labels / f"{frame:06}.txt").write_text(line)
    (tmp_path / "found/000004.txt").write_text(f"{line} 0.9")

    def recall(listing=None):
        scores = score_folders(labels, tmp_path / "found", None, has_camera, listing)
        return scores[f"Car/3d/{'hard' if has_camera else 'all'}/recall"]

    assert recall() == 100 / 8
    for split, frames in dict(train=range(3), val=range(4, 8), trainval=range(8)).items():
        (tmp_path / f"ImageSets/{split}.txt").write_text("\n".join(map(str, frames)))
    assert recall() == 100 / 4
    assert recall(tmp_path / "ImageSets/train.txt") == 0
    (tmp_path / "other.txt").write_text("4\n9")
    with pytest.raises(InputError, match="'9', which has no label file"):
        recall(tmp_path / "other.txt")
