"""KITTI's layout, filled from a rig that is not KITTI's. Each frame has one object that holds 200 points."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation

from tests.perception.datasets.lidar_files import USUAL_AXES, rig_frame
from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti import Kitti, SyntheticKitti
from zerotrain.perception.metrics.kitti import KittiAP, score_folders
from zerotrain.perception.ops.boxes import Detections, points_in_boxes

AROUND = [-70, -70, -5, 70, 70, 3]
BEHIND = (-20, 0, -0.95, 4, 1.6, 1.5, 0.3)


def held(data):
    sample = data[0]
    return points_in_boxes(sample["points"], sample["boxes"]).sum(dim=0).tolist()


def perfect_scores(data):
    batch = data.collate([data[0]])
    metric = KittiAP()
    return metric.compute(metric.process([Detections(batch["boxes"][0], torch.ones(1), batch["labels"][0])], batch))


@pytest.mark.parametrize(
    ("written", "settings"),
    [
        (dict(picture="jpg"), {}),
        (dict(picture="JPEG"), {}),
        (dict(picture=None), dict(image_size=[1920, 1200])),
        ({}, dict(camera_view=False)),
        (dict(name="00042"), dict(frames=[42])),
        (dict(name="1618.25 left"), dict(frames=["1618.25 left.bin"])),
        (dict(kind="Forklift"), dict(classes=["Car", "forklift"])),
        (dict(keys=("R_rect", "Tr_velo_cam")), {}),
        (dict(scan="binary"), {}),
    ],
    ids=str,
)
def test_the_object_keeps_its_points_and_is_scored(tmp_path, written, settings):
    rig_frame(tmp_path / "training", **written)
    data = Kitti(tmp_path, "trainval", **settings)
    assert held(data) == [200]
    assert perfect_scores(data)[f"{data.classes[-1]}/3d/moderate/recall"] == 100


@given(st.integers(0, 2**16), st.sampled_from([1, -1]))
def test_a_lidar_mounted_any_way_gives_the_same_sample(tmp_path_factory, seed, handedness):
    usual = tmp_path_factory.mktemp("usual")
    turned = tmp_path_factory.mktemp("turned")
    axes = handedness * USUAL_AXES @ Rotation.random(random_state=seed).as_matrix()
    rig_frame(usual / "training", picture=None)
    rig_frame(turned / "training", picture=None, axes=axes)
    expected, found = (Kitti(root, "trainval", image_size=[1920, 1200])[0] for root in (usual, turned))
    assert found["boxes"].tolist() == [pytest.approx([20, 0, -0.95, 4, 1.6, 1.5, 0.3], abs=1e-5)]
    torch.testing.assert_close(found["points"], expected["points"])


def test_a_tilted_lidar_can_keep_its_own_axes(tmp_path):
    rig_frame(tmp_path / "training", axes=USUAL_AXES @ Rotation.from_euler("y", 5, degrees=True).as_matrix())
    recorded = np.fromfile(tmp_path / "training/velodyne/000000.bin", "<f4").reshape(-1, 4)
    for turn_scans in (True, False):
        assert np.array_equal(Kitti(tmp_path, turn_scans=turn_scans)[0]["points"], recorded) != turn_scans


def test_an_object_behind_the_camera_is_no_target_unless_the_whole_scan_is_kept(tmp_path):
    rig_frame(tmp_path / "training", box=BEHIND)
    data = Kitti(tmp_path, "trainval", point_range=AROUND)
    assert (held(data), data.sample_classes(0)) == ([], set())
    with pytest.raises(InputError, match=r"no object of Car in the camera's view.*camera_view=False"):
        data.survey(training=True)
    data = Kitti(tmp_path, "trainval", point_range=AROUND, camera_view=False)
    assert (held(data), data.sample_classes(0)) == ([200], {"Car"})
    assert perfect_scores(data)["Car/3d/all/recall"] == 100


def test_a_picture_size_that_cannot_be_the_cameras_is_refused(tmp_path):
    rig_frame(tmp_path / "training")
    Image.new("1", (640, 400)).save(tmp_path / "training/image_2/000000.png")
    with pytest.raises(InputError, match=r"outside the 640 x 400 pixels of .*000000\.png"):
        Kitti(tmp_path, "trainval")
    shutil.rmtree(tmp_path / "training/image_2")
    with pytest.raises(InputError, match=r"000000\.txt puts the optical centre at \(960, 600\).*image_size="):
        Kitti(tmp_path, "trainval")


@pytest.mark.parametrize(
    ("written", "key", "recall", "message"),
    [
        (dict(kind="Forklift"), "Forklift/3d/easy", 100, ""),
        (dict(drawn="0 0 0 0"), "Car/3d/all", 100, "No label counts for Car at any difficulty"),
        (dict(drawn="0 0 10 10"), "Car/3d/hard", 0, "No label counts for Car at any difficulty"),
        (dict(kind="Auto"), "Car/3d/hard", 0, "No label counts for Car, so its scores are 0. The labels have Auto."),
    ],
)
def test_scoring_folders_says_when_no_label_counts(tmp_path, caplog, written, key, recall, message):
    rig_frame(tmp_path / "true", **written)
    rig_frame(tmp_path / "found", kind=key.partition("/")[0].lower())
    result = tmp_path / "found/label_2/000000.txt"
    result.write_text(result.read_text().strip() + " 0.9")
    assert score_folders(tmp_path / "true/label_2", result.parent)[f"{key}/recall"] == recall
    assert message in caplog.text if message else not caplog.text


def test_the_survey_counts_what_is_kept_and_what_is_not(tmp_path):
    folder = tmp_path / "training"
    rig_frame(folder, "a", axes=np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]))
    rig_frame(folder, "b", kind="scooter")
    rig_frame(folder, "c", box=BEHIND)
    rig_frame(folder, "d", box=(90, *BEHIND[1:]))
    data = Kitti(tmp_path, "trainval", classes=["Car", "Bus"], augmentations=dict(paste={}))
    assert data.survey(training=True).splitlines() == [
        "4 frames, of which 1 hold an object of the classes.",
        "  Car: 1, with a median size=[4.00, 1.60, 1.50], bottom=-1.70",
        "  Bus: 0",
        "Objects of other types than the classes are left out: 1 scooter.",
        "Objects outside the camera's view are left out, unless you set camera_view=False: 1 Car.",
        "Objects outside point_range are left out: 1 Car.",
        "Objects that can be pasted: 2 Car.",
        "1 scans are turned by their calibration, so that x is ahead, y left and z up.",
    ]


@pytest.mark.parametrize("inputs", [".", "testing", "testing/velodyne", "testing/velodyne/000000.bin", None])
def test_inputs_need_no_labels_and_find_their_calibration(tmp_path, inputs):
    rig_frame(tmp_path / "testing")
    shutil.rmtree(tmp_path / "testing/label_2")
    settings = dict(root="not/here" if inputs else tmp_path, split="val" if inputs else "test", frames=["000007"])
    data = Kitti.for_inputs(inputs and tmp_path / inputs, **settings, augmentations=dict(paste={}), redraw_empty=True)
    batch = data.collate([data[0]])
    assert (len(data), len(batch["points"][0]), len(batch["boxes"][0])) == (1, 200, 0)

    box = torch.tensor([[20, 5, -1, 4, 2, 2, 0.0]])
    data.write_results([Detections(box, torch.tensor([0.75]), torch.tensor([0]))], batch, tmp_path / "out")
    name, *numbers = (tmp_path / "out/000000.txt").read_text().split(" ")
    # The box spans x from -6 to -4, y from 0 to 2 and z from 18 to 22 for the camera, whose focal length is 1500.
    pixels = [960 - 1500 * 6 / 18, 600, 960 - 1500 * 4 / 22, 600 + 1500 * 2 / 18]
    expected = [-1, -1, np.arctan(5 / 20) - np.pi / 2, *pixels, 2, 2, 4, -5, 2, 20, -np.pi / 2, 0.75]
    assert (name, list(map(float, numbers))) == ("Car", pytest.approx(expected, abs=1e-3))


def test_a_split_that_lacks_its_calibration_is_refused_and_a_loose_scan_needs_none(tmp_path):
    rig_frame(tmp_path / "testing")
    shutil.rmtree(tmp_path / "testing/calib")
    with pytest.raises(InputError, match=r"Cannot read .*calib/000000\.txt"):
        Kitti.for_inputs(tmp_path, root="")
    scan = (tmp_path / "testing/velodyne/000000.bin").rename(tmp_path / "street.bin")
    sample = SyntheticKitti.for_inputs(scan, classes=["Car"], point_range=AROUND, num_points=64, size=3)[0]
    assert (sample["frame"].id, sample["frame"].camera, len(sample["points"])) == ("street", None, 64)
