"""Weights, model and data must agree on their geometry, and validation sees the frames as they were recorded."""

import dataclasses
import json
import shutil

import pytest
import torch

from tests.launch import records
from tests.perception.datasets.lidar_files import plain_frame
from tests.project import one_message
from tests.quick import quick
from zerotrain.checkpoint.manifest import read_manifest, write_manifest
from zerotrain.checkpoint.store import checkpoint_path
from zerotrain.perception.ops.boxes import Detections
from zerotrain.recipes.pointpillars import PointPillars

YARD = [-5.12, -5.12, -3, 5.12, 5.12, 3]
CAR = (-3, 0, -0.95, 4, 1.6, 1.5, 0)
SCANS = dict(type="lidar_folder", root="yard", point_range=YARD)
MODEL = dict(classes=["Car"], point_range=YARD, pillar_size=0.64)
CONFIG = dict(
    model=dict(type="pointpillars", **MODEL),
    data=dict(train=SCANS, val=SCANS | dict(split="val"), batch_size=2),
    engine=dict(backend="torch", zero=0),
    train=dict(steps=1, tensorboard=False),
)
FINER = "model.pillar_size is 0.32, but the weights have 0.64"


class Rig(torch.nn.Linear):
    """A user's model that always finds the car, whether or not it is there."""

    def __init__(self, height=1.7):
        super().__init__(1, 1)
        self.height = height

    def geometry_settings(self):
        return {"height": torch.tensor([self.height])}

    def forward(self, batch):
        return self.weight.sum()

    def predict(self, batch):
        scores = [0.5 + int(frame.id) / 1000 if len(frame.objects) else 0.9 for frame in batch["frame"]]
        return [Detections(torch.tensor([CAR]), torch.tensor([score]), torch.tensor([0])) for score in scores]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has a trained `run`, and a copy that is `earlier` in that it records no geometry."""
    folder = tmp_path_factory.mktemp("agreement")
    for frame in range(6):
        plain_frame(folder / "yard", str(frame), [("Car", CAR)])
    (folder / "config.json").write_text(json.dumps(CONFIG))
    quick("train", "config.json", "--work-dir", "run", cwd=folder)
    checkpoint = checkpoint_path(shutil.copytree(folder / "run", folder / "earlier"), 1)
    manifest = read_manifest(checkpoint)
    progress = manifest.progress | {"began_with": 1}
    write_manifest(checkpoint, dataclasses.replace(manifest, geometry={}, progress=progress))
    quick("export", "run", "run.pth", cwd=folder)
    return folder


def run(folder, command, *options, ok=True):
    verb, *words = command.split()
    return quick(verb, "config.json", *words, *(["--cfg-options", *options] if options else []), cwd=folder, ok=ok)


@pytest.mark.parametrize(
    ("command", "option", "words"),
    [
        ("eval run --nproc 2", "model.pillar_size=0.32", FINER),
        ("eval run.pth", "model.anchors.Car.bottom=-1", "model.anchors.Car.bottom is -1, but"),
        ("predict run/model.safetensors yard/points --out out", "data.val.max_intensity=255", "data.val.max_intensity"),
        ("train --finetune run --work-dir new", "model.pillar_size=0.32", FINER),
        ("train --resume --work-dir run --steps 2", "model.pillar_size=0.32", FINER),
        ("train --resume --work-dir earlier --steps 2", "model.pillar_size=0.32", FINER),
        ("eval earlier", "data.val.max_intensity=255", "data.val.max_intensity"),
        ("train --work-dir new", "data.val.max_intensity=255", "but data.train has"),
    ],
)
def test_another_geometry_is_refused_by_name(folder, command, option, words):
    one_message(run(folder, command, option, ok=False), words, '"changed_geometry" to train.accept')
    assert not (folder / "new/metrics.jsonl").exists()


def test_a_change_that_is_accepted_becomes_the_new_runs_geometry(folder):
    done = run(
        folder,
        "train --finetune run.pth --work-dir finer",
        "model.pillar_size=0.32",
        "train.accept=['changed_geometry']",
    )
    assert FINER in done.stdout + done.stderr
    one_message(run(folder, "eval finer", ok=False), "model.pillar_size is 0.64, but the weights have 0.32")


def test_an_export_is_a_plain_state_dict_and_weights_with_no_record_open(folder):
    model = PointPillars(**MODEL)
    model.load_state_dict(torch.load(folder / "run.pth", weights_only=True), strict=True)
    torch.save(model.state_dict(), folder / "bare.pth")
    assert "loss" in run(folder, "eval bare.pth", "model.pillar_size=0.32").stdout


def test_labels_that_the_models_range_misses_are_refused_unless_the_run_began_so(folder):
    ahead = "model.point_range=[0, -5.12, -3, 10.24, 5.12, 3]"
    one_message(run(folder, "train --work-dir new", ahead, ok=False), "data.train", "outside only the model's range")
    shutil.copytree(folder / "earlier", folder / "resumed")
    done = run(folder, "train --resume --work-dir resumed --steps 2", "data.val.max_intensity=255")
    assert "This run goes on as it began" in done.stdout + done.stderr


def test_a_users_model_joins_and_validation_is_neither_redrawn_nor_augmented(tmp_path):
    for frame in range(100):
        plain_frame(tmp_path / "yard", str(frame), [("Car", CAR)])
        if frame % 2:
            (tmp_path / f"yard/labels/{frame}.txt").write_text("")
    scans = SCANS | dict(split="trainval", redraw_empty=True, augmentations=dict(paste={}, rotate={}))
    sections = dict(
        model=dict(type=f"{__name__}:Rig"),
        data=dict(train=scans, val=scans, batch_size=20),
        evaluation=dict(metric=dict(type="kitti_ap")),
    )
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | sections))
    quick("train", "config.json", "--work-dir", "run", cwd=tmp_path, env={"ZEROTRAIN_CACHE": str(tmp_path / "cache")})
    # Each of the 50 false cars scores higher than each of the 50 true ones.
    assert records(tmp_path / "run", "val")[0]["Car/3d/all/R40"] == pytest.approx(50)
    refused = run(tmp_path, "eval run", "model.height=2", "data.val.augmentations=None", ok=False)
    one_message(refused, "model.height is [2], but the weights have [1.7")
