"""Scans with no labels and the files that the servers take, one's own tables, and the survey."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.perception.datasets.test_nuscenes import write_download
from tests.perception.datasets.test_semantickitti import write_scan
from zerotrain.errors import InputError
from zerotrain.perception.metrics.segmentation import SegmentationIoU
from zerotrain.perception.ops.nearest import nearest_labels
from zerotrain.recipes.lsk3dnet import NuScenesLidarseg, SemanticKitti, SyntheticLidarseg

# `learning_map_inv` of semantic-kitti-api's config, for the classes 1 to 19.
RAW_IDS = [10, 11, 15, 18, 20, 30, 31, 32, 40, 44, 48, 49, 50, 51, 70, 71, 72, 80, 81]
RANGE = [0, -1, -1, 30, 1, 1]

pytestmark = pytest.mark.usefixtures("cache")


def results(scans, out, dtype=np.uint32):
    """The files of a model that takes a point's x for its label, by their paths."""
    scans = pickle.loads(pickle.dumps(scans))
    batch = scans.collate([scans[index] for index in range(len(scans))])
    assert "labels" not in batch
    scans.write_results(batch["points"][:, 0].long().clamp(min=1).split(batch["sizes"]), batch, out)
    files = sorted(path for path in out.rglob("*.*") if path.suffix != ".json")
    return {path.relative_to(out).as_posix(): np.fromfile(path, dtype).tolist() for path in files}


def write_line(path, positions):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.array([[x, 0, 0, 0.5] for x in positions], np.float32).tofile(path)


def write_test_split(root, sequences=range(11, 22)):
    for number in sequences:
        write_line(root / f"sequences/{number}/velodyne/000000.bin", [9])


@pytest.mark.parametrize(
    ("name", "content", "gap"),
    [
        ("13/velodyne/000000.bin", None, "no scans for the test sequences 13"),
        ("13/velodyne/000002.bin", bytes(16), "2 of the 3 scans of sequence 13"),
        ("21/poses.txt", b"1 0\n1 0\n", "1 of the 2 scans of sequence 21"),
    ],
)
def test_a_part_of_semantickittis_test_split_gives_no_submission(tmp_path, name, content, gap):
    write_test_split(tmp_path / "dataset")
    assert len(SemanticKitti.for_inputs(tmp_path, root="absent")) == 11
    path = tmp_path / "dataset/sequences" / name
    path.unlink(missing_ok=True)
    if content:
        path.write_bytes(content)
    with pytest.raises(InputError, match=f"{gap}. A submission needs the whole test split"):
        SemanticKitti.for_inputs(tmp_path, root="absent")
    assert len(SemanticKitti.for_inputs(tmp_path / "dataset/sequences/21", root="absent")) == 1


def test_a_part_of_a_nuscenes_split_gives_no_submission(tmp_path):
    for version in ("v1.0-test", "v1.0-trainval"):
        write_download(tmp_path, version)
    (tmp_path / "samples/LIDAR_TOP/103_1.pcd.bin").unlink()
    with pytest.raises(InputError, match=r"only 5 of its 6 test scans\. A submission needs the whole split"):
        NuScenesLidarseg.for_inputs(None, root=str(tmp_path), split="test")
    assert len(results(NuScenesLidarseg.for_inputs(None, root=str(tmp_path)), tmp_path / "out", np.uint8)) == 3
    assert not list(tmp_path.rglob("submission.json"))


def test_scenes_that_only_the_validation_set_holds_out_are_refused(tmp_path):
    write_download(tmp_path)
    val = NuScenesLidarseg(str(tmp_path), "val", val_scenes=["scene-0061"])
    val.check_held_out(NuScenesLidarseg(str(tmp_path), val_scenes=["scene-0061"]))
    with pytest.raises(InputError, match=r"2 of the 2 validation samples are in data\.train too"):
        val.check_held_out(NuScenesLidarseg(str(tmp_path)))


@pytest.mark.parametrize(("point_range", "accuracy"), [(RANGE, 50), (None, 75), ([200, 0, 0, 201, 1, 1], 75)])
def test_validation_scores_every_labelled_point_as_it_was_recorded(tmp_path, point_range, accuracy):
    write_line(tmp_path / "sequences/08/velodyne/000000.bin", [1, 9, 35, -2, 50])
    (tmp_path / "sequences/08/labels").mkdir()
    np.array([10, 40, 81, 11, 0], np.uint32).tofile(tmp_path / "sequences/08/labels/000000.label")
    training = SemanticKitti(str(tmp_path), "val", point_range, augmentations=["rotate", "dropout"])
    scans = training.for_evaluation()
    batch = scans.collate([scans[0], scans[0]])
    # The model takes x for the label, which is right but for the point at -2.
    predictions = batch["points"][:, 0].long().clamp(1, 19).split(batch["sizes"])
    metric = SegmentationIoU("semantickitti")
    assert metric.compute(metric.process(predictions, batch))["accuracy"] == accuracy
    assert training.augmentations == ("rotate", "dropout")
    for classes in ("nuscenes", metric.classes[::-1]):
        with pytest.raises(InputError, match="the data set's names, in their order"):
            SegmentationIoU(classes).process(predictions, batch)


def test_every_point_of_a_semantickitti_scan_gets_a_raw_id(tmp_path):
    write_line(tmp_path / "sequences/11/velodyne/000000.bin", [np.nan, -7, *range(1, 20), 5, 90, np.inf])
    write_line(tmp_path / "sequences/21/velodyne/000000.bin", [np.nan])
    write_line(tmp_path / "sequences/21/velodyne/000001.bin", [-4])
    write_test_split(tmp_path, range(12, 21))
    scans = SemanticKitti.for_inputs(None, root=str(tmp_path), split="test", point_range=RANGE, augmentations=["scale"])
    assert results(scans, tmp_path / "out") == {
        **{f"sequences/{number}/predictions/000000.label": [40] for number in range(12, 21)},
        "sequences/11/predictions/000000.label": [20, 10, *RAW_IDS, 20, 81, 20],
        "sequences/21/predictions/000000.label": [10],
        "sequences/21/predictions/000001.label": [10],
    }


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ("dataset/sequences/08", "sequences/08/predictions/5.label"),
        ("dataset/sequences/08/velodyne", "sequences/08/predictions/5.label"),
        ("dataset/sequences/08/velodyne/5.bin", "sequences/08/predictions/5.label"),
        ("yard", "scan 1.2.label"),
        ("yard/scan 1.2.bin", "scan 1.2.label"),
    ],
)
def test_a_result_lies_where_its_scan_implies(tmp_path, inputs, expected):
    for name in ("dataset/sequences/08/velodyne/5.bin", "dataset/sequences/12/velodyne/7.bin", "yard/scan 1.2.bin"):
        write_line(tmp_path / name, [9])
    assert results(SemanticKitti.for_inputs(tmp_path / inputs, root="absent"), tmp_path / "out") == {expected: [40]}


@pytest.mark.parametrize("kind", [SemanticKitti, NuScenesLidarseg, SyntheticLidarseg])
def test_a_scan_in_another_format_is_refused(tmp_path, kind):
    np.save(tmp_path / "a.npy", np.ones((32, 4), np.float32))
    with pytest.raises(InputError, match=r"a\.npy is no scan .* \.bin"):
        kind.for_inputs(tmp_path / "a.npy", root="absent")


@given(st.integers(0, 10_000))
def test_a_point_out_of_range_borrows_the_nearest_ones_label(seed):
    generator = torch.Generator().manual_seed(seed)
    wanted, points = (80 * torch.randn(count, 3, generator=generator) for count in (20, 50))
    nearest = (wanted[:, None] - points).norm(dim=2).argmin(1)
    assert torch.equal(nearest_labels(wanted, points, torch.arange(50)), nearest)


def test_a_model_with_other_classes_is_refused(tmp_path):
    write_line(tmp_path / "a.bin", [20])
    scans = SemanticKitti.for_inputs(tmp_path, root="absent")
    scans.use_classes(scans.class_names)
    with pytest.raises(InputError, match=r"has learned the labels \['unlabelled', 'road'"):
        scans.use_classes(SyntheticLidarseg().class_names)
    with pytest.raises(InputError, match="label 20, but SemanticKITTI has only 19"):
        results(scans, tmp_path / "out")


@pytest.mark.parametrize(
    ("version", "tables", "split", "name", "scenes"),
    [
        ("v1.0-trainval", "v1.0-test", "test", "test", (61, 103, 553)),
        ("v1.0-trainval", "v1.0-test", None, "test", (61, 103, 553)),
        ("v1.0-trainval", "v1.0-trainval", "val", "val", (103, 553)),
        ("v1.0-mini", "v1.0-mini", "val", "mini_val", (103,)),
    ],
)
def test_a_nuscenes_submission_has_each_key_scan_by_its_token(tmp_path, version, tables, split, name, scenes):
    root = tmp_path / "nuscenes"
    out = tmp_path / "out"
    write_download(root, tables)
    shutil.rmtree(root / "lidarseg")
    (root / tables / "lidarseg.json").unlink()
    scans = NuScenesLidarseg.for_inputs(None if split else root, root=str(root), split=split, version=version)
    expected = {f"lidarseg/{name}/{scene}_{time}_lidarseg.bin": [1] * 32 for scene in scenes for time in (1, 2)}
    assert results(scans, out, np.uint8) == expected
    meta = dict(use_camera=False, use_lidar=True, use_radar=False, use_map=False, use_external=False)
    assert json.loads((out / name / "submission.json").read_text()) == {"meta": meta}


def test_a_loose_nuscenes_scan_gets_the_benchmarks_class_numbers(tmp_path):
    np.array([[x, 0, 0, 9, 31] for x in range(1, 17)], np.float32).tofile(tmp_path / "a.pcd.bin")
    scans = NuScenesLidarseg.for_inputs(tmp_path / "a.pcd.bin", root="absent")
    assert results(scans, tmp_path / "out", np.uint8) == {"a_lidarseg.bin": list(range(1, 17))}


def test_lyfts_real_tables_serve_as_a_version_of_ones_own(samples, tmp_path):
    shutil.copytree(samples("exports/nuscenes_tables_lyft"), tmp_path / "lyft", copy_function=shutil.copyfile)
    (tmp_path / "lyft").chmod(0o755)
    (scene,) = json.loads((tmp_path / "lyft/scene.json").read_text())
    lidar = [row for row in json.loads((tmp_path / "lyft/sample_data.json").read_text()) if row["fileformat"] == "bin"]
    for row in lidar:
        (tmp_path / row["filename"]).parent.mkdir(exist_ok=True)
        np.ones((2, 5), np.float32).tofile(tmp_path / row["filename"])
    settings = dict(root=str(tmp_path), version="lyft", val_scenes=[scene["name"]])
    found = results(NuScenesLidarseg.for_inputs(None, split="val", **settings), tmp_path / "out", np.uint8)
    assert (len(found), found) == (3, {f"lidarseg/val/{row['token']}_lidarseg.bin": [1, 1] for row in lidar})
    with pytest.raises(InputError, match=r"lacks the nuScenes tables lidarseg\.json"):
        NuScenesLidarseg(split="val", **settings)


def test_own_tables_take_their_validation_scenes_and_classes_by_name(tmp_path):
    write_download(tmp_path, "yard")
    settings = dict(root=str(tmp_path), version="yard", val_scenes=["scene-0061"])
    train, val = (NuScenesLidarseg(split=split, **settings) for split in ("train", "val"))
    assert [[files.id for files in part.files] for part in (train, val)] == [
        ["103_1", "103_2", "553_1", "553_2"],
        ["61_1", "61_2"],
    ]
    (tmp_path / "yard/category.json").write_text(json.dumps([dict(index=1, name="mud"), dict(index=2, name="crane")]))
    with pytest.raises(InputError, match=r"category\.json does not number .*crane.*`classes`"):
        NuScenesLidarseg(**settings)
    own = NuScenesLidarseg(**settings, classes=dict(crane=[2, 3], mud=[1]))
    assert (own.class_names, own[0]["labels"][:6].tolist()) == (["unlabelled", "crane", "mud"], [0, 2, 1, 1, 0, 0])
    (tmp_path / "yard/category.json").write_text(
        json.dumps([dict(index=17, name="vehicle.car"), dict(index=24, name="flat.driveable_surface")])
    )
    assert NuScenesLidarseg(**settings).class_names[4] == "car"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(val_scenes=None), "no official split.*val_scenes.*scene-0061, scene-0103"),
        (dict(val_scenes=["scene-61"]), "'scene-61', which .*scene.json lacks"),
        (dict(val_scenes="scene-0061"), "must be a list"),
        (dict(split="val"), "no scan of a val scene"),
        (dict(classes=dict(mud=[1], crane=[1])), "its own ids"),
        (dict(classes=["mud"]), "its own ids"),
    ],
)
def test_a_wrong_setting_of_own_tables_is_explained(tmp_path, change, message):
    write_download(tmp_path, "yard")
    with pytest.raises(InputError, match=message):
        NuScenesLidarseg(str(tmp_path), version="yard", **dict(val_scenes=[]) | change)


def test_the_survey_counts_each_class_and_what_is_left_out(tmp_path):
    for frame in "012":
        write_scan(tmp_path, frame=frame)
    (tmp_path / "sequences/08/labels/2.label").write_bytes(b"")
    scans = SemanticKitti(str(tmp_path), "val", [-1, -1, -1, 11, 11, 11])
    report = scans.survey(training=True)
    for words in (
        "3 scans",
        "car (2), bicycle (0)",
        "road (2)",
        "traffic-sign (0)",
        "point_range (2)",
        "no class (2)",
        "2.label has 0 bytes",
    ):
        assert words in report
    with pytest.raises(InputError, match=r"2\.label has 0 bytes"):
        scans.survey(training=False)


@pytest.mark.parametrize("training", [True, False])
def test_scans_that_cannot_teach_are_refused(tmp_path, training):
    for frame in range(40):
        write_scan(tmp_path, frame=f"{frame:02d}")
        if frame != 1:
            (tmp_path / f"sequences/08/labels/{frame:02d}.label").write_bytes(bytes(16))
    assert "road (1)" in SemanticKitti(str(tmp_path), "val").survey(training)
    with pytest.raises(InputError, match="none of their 160 points is in the point_range"):
        SemanticKitti(str(tmp_path), "val", RANGE).survey(training)
    with pytest.raises(InputError, match="none of their 40 points in range has a class"):
        SemanticKitti(str(tmp_path), "val", [7, 7, 7, 11, 11, 11]).survey(training)
    shutil.rmtree(tmp_path / "sequences/08/labels")
    with pytest.raises(InputError, match="a download of their own"):
        SemanticKitti(str(tmp_path), "val").survey(training)


def test_labels_and_predictions_with_no_truth_are_drawn_alike(tmp_path):
    streets = SyntheticLidarseg(size=1)
    unlabelled = SyntheticLidarseg.for_inputs(None, size=1)
    batch = streets.collate([streets[0]])
    streets.draw_batch(batch, tmp_path / "taught")
    metric = SegmentationIoU(streets.class_names[1:])
    metric.draw([batch["labels"]], unlabelled.collate([unlabelled[0]]), tmp_path / "predicted")
    taught, predicted = (np.asarray(Image.open(tmp_path / f"{name}/000000.png")) for name in ("taught", "predicted"))
    assert np.ptp(taught[..., :3], axis=2).astype(bool).mean() > 0.02
    # Only the titles differ.
    assert 0 < (taught != predicted).any(2).mean() < 0.005
