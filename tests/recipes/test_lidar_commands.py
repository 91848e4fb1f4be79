"""Both detectors through the command line, on a user's own scans and from other people's weights."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.launch import records
from tests.perception.datasets.lidar_files import FORMATS, plain_frame, points_in, rig_frame, save_scan
from tests.project import one_message
from tests.quick import quick
from tests.recipes.lidar_references import mmdetection3d_3dssd, openpcdet_pointpillars
from tests.sampling import in_ci

YARD = [-5.12, -5.12, -3, 5.12, 5.12, 3]
SMALL = {
    "3dssd": {"model.samples": [64, 16, 8], "data.train.num_points": 256, "data.val.num_points": 256},
    "pointpillars": {"model.point_range": YARD, "model.score_threshold": 0.0},
}


def options(values):
    return ["--cfg-options", *(f"{key}={value!r}" for key, value in values.items())]


def yard(root, recipe, frames=4):
    """The words that point a recipe's `own_lidar` at a few small scans, each with a vehicle and a pedestrian."""
    for index, (x, y) in enumerate(np.random.default_rng(0).uniform(-1, 1, (frames, 2)).tolist()):
        objects = [
            ("Vehicle", (x, y - 2.5, -0.9, 4.4, 1.8, 1.6, 0.1)),
            ("Pedestrian", (3 * y, x + 3, -0.85, 0.8, 0.6, 1.7, 0)),
        ]
        plain_frame(root, f"yard {index}", objects, FORMATS[index % len(FORMATS)])
    values = {**SMALL[recipe], "data.workers": 0, "data.batch_size": 2, "train.tensorboard": False}
    return ["--data-root", root, *options(values | {f"data.{part}.point_range": YARD for part in ("train", "val")})]


@pytest.mark.parametrize("recipe", SMALL)
def test_own_scans_from_training_to_results(recipe, tmp_path):
    config = f"{recipe}/own_lidar"
    words = yard(tmp_path / "yard", recipe)
    done = quick("train", config, "--backend", "torch", "--steps", 2, "--work-dir", "run", *words, cwd=tmp_path)
    assert "Vehicle: 2, with a median size=[4.40, 1.80, 1.60], bottom=-1.70" in done.stdout + done.stderr
    [logged] = records(tmp_path / "run", "val")

    (tmp_path / "yard/points").rename(tmp_path / "new scans")
    (tmp_path / "yard/labels").rename(tmp_path / "labels")
    quick("predict", config, "run", "new scans", "--out", "found", "--draw", *words, cwd=tmp_path)
    for suffix in ("txt", "png"):
        assert sorted(path.stem for path in (tmp_path / "found").rglob(f"*.{suffix}")) == [
            f"yard {i}" for i in range(4)
        ]
    assert (tmp_path / "found/yard 3.txt").read_text().split()[7] in ("Vehicle", "Pedestrian")
    scores = quick("score", "lidar", "labels", "found", "--min-iou", "Vehicle=0", "--json", cwd=tmp_path)
    assert "Pedestrian/3d/all/R40" in json.loads(scores.stdout).keys() & logged.keys()


@pytest.mark.slow
@pytest.mark.ci
def test_a_short_run_of_the_template_scores_what_it_has_learned_and_resumes_exactly(tmp_path):
    config = "pointpillars/own_lidar"
    words = yard(tmp_path / "yard", "pointpillars", frames=2)
    words += ["data.train.split=trainval", "data.val.split=trainval", "data.train.augmentations=None"]
    words += ["evaluation.every_epochs=None", "model.pillar_size=0.32", "checkpoint.every_steps=37"]
    train = ["train", config, "--backend", "torch", "--zero", 0, "--steps", 40, *words]
    quick(*train, "--work-dir", "run", cwd=tmp_path)
    assert records(tmp_path / "run", "val")[-1]["Vehicle/3d/all/recall"] == 100
    exported = quick("eval", config, "run/model.safetensors", "--json", *words, cwd=tmp_path)
    assert json.loads(exported.stdout)["Vehicle/3d/all/recall"] == 100

    quick(*train, "--work-dir", "resumed", "--resume", "run/checkpoints/step_00000037", cwd=tmp_path)
    resumed, unbroken = (load_file(tmp_path / run / "model.safetensors") for run in ("resumed", "run"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "steps"), [("3dssd", 300), in_ci("pointpillars", 150)])
def test_own_classes_are_learned(recipe, steps, tmp_path):
    config = f"{recipe}/own_lidar"
    words = yard(tmp_path / "yard", recipe, frames=2)
    words += ["data.train.split=trainval", "data.val.split=trainval", "data.train.augmentations=None"]
    words += ["evaluation.every_epochs=None"]
    quick("train", config, "--backend", "torch", "--steps", steps, "--work-dir", "run", *words, cwd=tmp_path)
    quick("predict", config, "run", "yard/points", "--out", "found", *words, cwd=tmp_path)
    scores = json.loads(quick("score", "lidar", "yard/labels", "found", "--json", cwd=tmp_path).stdout)
    assert scores["Vehicle/3d/all/recall"] == scores["Pedestrian/3d/all/recall"] == 100


def test_the_doctor_gives_the_anchors_that_the_model_lacks_and_draws_the_samples(tmp_path):
    words = [*yard(tmp_path / "yard", "pointpillars"), "model.anchors=None"]
    done = quick("doctor", "pointpillars/own_lidar", "--no-ranks", "--draw", "drawn", *words, cwd=tmp_path)
    assert "size=[4.40, 1.80, 1.60], bottom=-1.70" in done.stdout
    assert list((tmp_path / "drawn").rglob("yard *.png"))


def test_openpcdets_file_predicts_a_test_split_in_kittis_format(tmp_path):
    torch.manual_seed(0)
    saved = dict(epoch=80, it=9280, model_state=openpcdet_pointpillars().state_dict(), version="pcdet+0.6.0")
    torch.save(saved, tmp_path / "checkpoint_epoch_80.pth")
    rig_frame(tmp_path / "kitti/testing")
    shutil.move(tmp_path / "kitti/testing/label_2", tmp_path / "labels")
    words = [
        "--data-root",
        "kitti",
        *options({"model.point_range": [15, -2.56, -3, 25.24, 2.56, 1], "data.workers": 0}),
    ]
    done = quick(
        "predict", "pointpillars/kitti", "checkpoint_epoch_80.pth", "test", "--out", "found", *words, cwd=tmp_path
    )
    assert "OpenPCDet's PointPillars" in done.stdout + done.stderr

    lines = [line.split(" ") for line in (tmp_path / "found/000000.txt").read_text().splitlines()]
    assert lines and all(len(line) == 16 and line[0] in ("Car", "Pedestrian", "Cyclist") for line in lines)
    assert "Car/3d/moderate/R40" in quick("score", "kitti", "labels", "found", cwd=tmp_path).stdout


def test_mmdetection3ds_file_is_taken_or_refused_by_its_version(tmp_path):
    tensors = mmdetection3d_3dssd().state_dict()
    torch.save(dict(meta=dict(mmengine_version="0.10.4"), state_dict=tensors), tmp_path / "new.pth")
    torch.save(dict(meta=dict(mmdet3d_version="0.13.0+1a2b3c4"), state_dict=tensors), tmp_path / "old.pth")
    save_scan(points_in((20, 0, -1, 4, 2, 2, 0)), tmp_path, "street", "ascii")
    words = ["street.pcd", "--out", "found", *options({"model.samples": [64, 16, 8], "data.workers": 0})]
    one_message(quick("predict", "3dssd/kitti", "old.pth", *words, cwd=tmp_path, ok=False), "old.pth", "0.13.0")
    quick("predict", "3dssd/kitti", "new.pth", *words, cwd=tmp_path)
    assert (tmp_path / "found/street.txt").read_text().split()[7] == "Car"
    refused = quick("predict", "3dssd/kitti", "new.pth", *words, "data.val.max_intensity=255", cwd=tmp_path, ok=False)
    one_message(refused, "data.val.max_intensity")
