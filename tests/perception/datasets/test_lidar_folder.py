import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread

from tests.perception.datasets.lidar_files import FORMATS, plain_frame, points_in, save_scan
from zerotrain.errors import InputError
from zerotrain.perception.datasets.held_out import split_in_time
from zerotrain.perception.datasets.lidar_folder import LidarFolder
from zerotrain.perception.metrics.kitti import KittiAP, score_folders
from zerotrain.perception.ops.boxes import Detections, points_in_boxes

FORKLIFT = (-10, 3, -0.5, 3, 1.2, 2, 2.5)
WORKER = (4, -6, -0.6, 0.6, 0.5, 1.8, -1)
LINE = "-10 3 -0.5 3 1.2 2 2.5 Forklift"
CLASSES = ["Worker", "Forklift"]


@pytest.fixture
def root(tmp_path):
    """Five frames, one in each format, with a forklift behind the sensor and a worker to its right."""
    for kind in FORMATS:
        plain_frame(tmp_path / "my yard [2]", f"as {kind}", [("Forklift", FORKLIFT), ("Worker", WORKER)], kind)
    return tmp_path / "my yard [2]"


def every(root, **settings):
    return LidarFolder(root, "trainval", **{"classes": CLASSES, **settings})


def names(data):
    return [frame.id for frame in data.frames]


def test_each_format_gives_the_boxes_around_their_points(root):
    data = every(root)
    assert len(data) == 5
    for sample in map(data.__getitem__, range(5)):
        assert sample["boxes"].tolist() == [pytest.approx(FORKLIFT), pytest.approx(WORKER)]
        assert sample["labels"].tolist() == [1, 0]
        assert points_in_boxes(sample["points"], sample["boxes"]).sum(dim=0).tolist() == [200, 200]


@pytest.mark.parametrize(
    "text",
    [f"\ufeff{LINE}\r\n\r\n", f"# format: [x y z ...]\n{LINE}", f"{LINE} 0.9", LINE.upper().replace(" ", "\t")],
)
def test_label_files_as_people_save_them(root, text):
    (root / "labels/as ascii.txt").write_bytes(text.encode())
    assert every(root)[0]["boxes"].tolist() == [pytest.approx(FORKLIFT)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LINE.replace(" ", ","), "it has 1 fields"),
        ("Forklift -10 3 -0.5 3 1.2 2 2.5", "'Forklift' is not a number"),
        (LINE.replace("Forklift", "Fork lift"), "'lift' is not a number"),
        (LINE.replace("2.5", "143.2"), "seems to be in degrees"),
        (LINE.replace("1.2", "0"), "not positive"),
        ("Car 0 0 0 500 170 700 260 1.5 1.6 4 -2 1.7 10 0", "it has 15 fields"),
    ],
)
def test_a_bad_label_is_named(root, text, cause):
    (root / "labels/as npy.txt").write_text(f"\n{text}")
    with pytest.raises(InputError, match=rf"as npy\.txt, line 2: .*{cause}"):
        every(root)


def test_scans_with_no_label_file_are_the_test_split_until_lists_say_otherwise(root, caplog):
    with pytest.raises(InputError, match="has no test split"):
        LidarFolder.for_inputs(root, root="", classes=CLASSES)
    (root / "labels/as bin.txt").unlink()
    assert names(LidarFolder(root, "train", independent_frames=True)) == ["as ascii", "as binary_compressed"]
    assert names(LidarFolder(root, "val", independent_frames=True)) == ["as binary", "as npy"]
    with pytest.raises(InputError, match="the 4 frames cannot be divided"):
        LidarFolder(root, "val")
    assert "1 of 5 scans have no label file" in caplog.text
    assert names(LidarFolder.for_inputs(root, root="")) == ["as bin"]

    (root / "ImageSets").mkdir()
    for split, text in dict(train="as bin", val="as npy\nas ply", test="as npy").items():
        (root / f"ImageSets/{split}.txt").write_text(text)
    assert names(LidarFolder.for_inputs(None, root=root, split="test")) == ["as npy"]
    with pytest.raises(InputError, match=r"Cannot read .*as bin\.txt"):
        LidarFolder(root, "train")
    with pytest.raises(InputError, match=r"val\.txt names the frame 'as ply'"):
        LidarFolder(root, "val")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(classes=["Car"]), "no object of Car, so there is nothing to .*5 Forklift, 5 Worker"),
        (dict(point_range=[20, -9, -3, 40, 9, 3]), r"inside point_range=\[20.*x from -10\.0 to 4\.0"),
        (dict(point_range=[-20, -9, 2, 40, 9, 6]), r"No point of the 5 scans.*z from -1\.4 to 0\.4"),
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_data_that_cannot_teach_or_be_scored_is_refused(root, settings, cause, training):
    with pytest.raises(InputError, match=cause):
        every(root, **settings).survey(training)


def test_labels_on_other_axes_than_the_scans_are_found_out(root):
    for path in sorted((root / "labels").iterdir()):
        assert "hold no point" in every(root).survey(True) or path.stem == "as ascii"
        path.write_text("3 10 -0.5 3 1.2 2 2.5 Forklift")
    with pytest.raises(InputError, match=r"No box holds a point.*same axes"):
        every(root).survey(True)


def test_inputs_with_other_intensities_are_remarked_on(tmp_path, caplog):
    scan = save_scan(points_in(WORKER) * [1, 1, 1, 510], tmp_path, "bright", "binary")
    assert LidarFolder.for_inputs(scan, root="", max_intensity=255)[0]["points"][:, 3].unique() == 1
    assert not caplog.text
    LidarFolder.for_inputs(scan, root="")
    assert "Intensities reach 255" in caplog.text


def test_labels_follow_the_names_that_the_model_has_learned(root):
    data = every(root)
    assert (data.class_names, data.sample_classes(0)) == (CLASSES, set(CLASSES))
    data.use_classes(["Pallet", "Cone", "Forklift"])
    assert (data[0]["labels"].tolist(), data.sample_classes(0)) == ([2], {"Forklift"})
    assert "are left out: 5 Worker" in data.survey(training=False)


@pytest.mark.parametrize("classes", [[], "Forklift", ["Fork lift"], ["Worker", "worker"], ["DontCare"]])
def test_classes_that_no_label_could_have_are_refused(root, classes):
    with pytest.raises(InputError, match="must be a list of the labels' types"):
        every(root, classes=classes)


@given(st.floats(0.05, 0.95), st.sampled_from([0.5, 0.8]))
def test_a_detection_counts_by_its_overlap_in_a_batch_and_in_a_file(tmp_path_factory, slide, least):
    root = tmp_path_factory.mktemp("yard")
    plain_frame(root, "a", [("Forklift", FORKLIFT)])
    data = every(root)
    min_iou = dict(forklift=least) if least != 0.5 else {}
    batch = data.collate([data[0]])
    metric = KittiAP(min_iou=min_iou)
    box = np.array(FORKLIFT) + 3 * slide * np.array([np.cos(2.5), np.sin(2.5), 0, 0, 0, 0, 0])
    records = metric.process([Detections(torch.tensor(box[None]), torch.tensor([0.25]), torch.tensor([1]))], batch)
    metric.write(records, root / "found")

    *numbers, name, score = (root / "found/a.txt").read_text().split()
    assert (list(map(float, numbers)), name, score) == (pytest.approx(box, abs=1e-4), "Forklift", "0.25")
    if abs((iou := (1 - slide) / (1 + slide)) - least) > 1e-3:
        for scores in (metric.compute(records), score_folders(root / "labels", root / "found", min_iou, False)):
            assert scores["Forklift/3d/all/recall"] == scores["Forklift/bev/all/recall"] == 100 * (iou > least)
            assert not any("2d" in key or "easy" in key for key in scores)


def test_each_sample_of_a_batch_is_drawn_with_its_targets(root, tmp_path):
    data = every(root)
    data.draw_batch(data.collate([data[0], data[0]]), tmp_path / "drawn")
    assert sorted(path.name for path in (tmp_path / "drawn").iterdir()) == ["as ascii (2).png", "as ascii.png"]
    above_legend = imread(tmp_path / "drawn/as ascii.png")[:-80]
    assert (above_legend[..., 2] - above_legend[..., 0] > 0.5).any()


def test_own_classes_are_pasted_from_a_bank_that_follows_the_labels(root):
    plain_frame(root, "alone", [("Worker", WORKER)])
    settings = dict(augmentations=dict(paste=dict(counts=dict(Forklift=3), skip_beyond_hard=True)))
    assert every(root, **settings)[0]["labels"].tolist() == [0, 1]
    (root / "labels/as npy.txt").write_text("")
    assert every(root, **settings).augmentations["paste"].available() == {"Forklift": 4}


def test_a_frame_with_no_box_left_is_replaced_by_one_that_has_some(root):
    (root / "labels/as ascii.txt").write_text("")
    assert len(every(root)[0]["boxes"]) == 0
    data = every(root, redraw_empty=True)
    drawn = []
    for seed in [*range(20), 0]:
        np.random.seed(seed)
        drawn.append(data[0]["frame"].id)
    assert (set(drawn), drawn[-1]) == (set(names(data)[1:]), drawn[0])


@given(st.integers(3, 1500), st.sampled_from(["{}", "yard_{:04}", "run2 frame {} top", "1532402927.{:06}"]))
def test_with_no_lists_a_gap_in_time_lies_between_training_and_validation(count, pattern):
    times = {pattern.format(time): time for time in range(count)}
    training, validation = ([times[name] for name in part] for part in split_in_time(sorted(times)))
    assert validation == list(range(count - len(validation), count)) and len(validation) >= count / 5
    assert training == list(range(len(training))) and len(training) >= count / 3
    assert validation[0] - training[-1] > max(1, min(count / 10, 100))


def test_a_validation_list_with_training_frames_is_refused(root):
    (root / "ImageSets").mkdir()
    for split, text in dict(train="as bin", trainval="as bin\nas npy", val="as npy").items():
        (root / f"ImageSets/{split}.txt").write_text(text)
    LidarFolder(root, "val").check_held_out(LidarFolder(root, "train"))
    LidarFolder(root, "train").check_held_out(LidarFolder(root, "trainval"))
    LidarFolder(root, frames=["as npy"]).check_held_out(LidarFolder(root, frames=["as npy", "as bin"]))
    for training in (LidarFolder(root, "trainval"), LidarFolder(root, frames=["as npy"])):
        with pytest.raises(InputError, match="1 of the 2 validation samples"):
            LidarFolder(root, frames=["as npy", "as ascii"]).check_held_out(training)
    with pytest.raises(InputError, match=r"1 of the 1 validation samples .*as npy.*leaky_validation"):
        LidarFolder(root, "val").check_held_out(LidarFolder(root / "../my yard [2]", "trainval"))


@pytest.mark.parametrize(
    ("data_range", "model_range", "lost"),
    [
        ([-20, -9, -3, 20, 9, 3], [-11, -7, -1, 5, 4, 1], None),
        ([-20, -9, -3, 20, 9, 3], [-9.5, -9, -3, 20, 9, 3], None),
        ([0, -9, -3, 20, 9, 3], [0, -7, -3, 9, 7, 3], None),
        ([-20, -9, -3, 20, 9, 3], [0, -9, -3, 20, 9, 3], "5 lie outside only the model's"),
        ([-20, -9, -3, 20, 9, 3], [-20, -9, 1, 20, 9, 5], "10 lie outside only the model's"),
        ([-20, 0, -3, 20, 9, 3], [-20, -9, -3, 20, 9, 3], "5 lie outside only the data set's"),
    ],
)
def test_two_ranges_may_differ_only_where_no_object_is(root, data_range, model_range, lost):
    with pytest.raises(InputError, match=lost) if lost else contextlib.nullcontext():
        every(root, point_range=data_range).check_model({"point_range": model_range})


def test_the_intensity_scale_is_the_one_that_the_model_sees(tmp_path):
    def scale(brightest, max_intensity):
        points = points_in(WORKER)
        points[:, 3] = np.linspace(0, brightest, len(points))
        scan = save_scan(points, tmp_path, "scan", "npy")
        return LidarFolder.for_inputs(scan, root="", max_intensity=max_intensity).geometry_settings()["max_intensity"]

    assert scale(0.99, 1) == scale(0.3, 1) == scale(255, 255) == scale(60, 255) == scale(40_000, 65535)
    assert len({scale(1, 1), scale(255, 1), scale(1, 255), scale(100, 100), scale(0, 1)}) == 5
