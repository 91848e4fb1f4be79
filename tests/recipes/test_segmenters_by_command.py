"""The two segmentation recipes through the real commands: from published weights or one's own data to results."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO

from tests.perception.datasets.test_nuscenes import write_download
from tests.project import one_message
from tests.quick import quick
from tests.recipes.e2ec import test_published as e2ec
from tests.recipes.e2ec.test_own_data import parts
from tests.recipes.lsk3dnet import test_published as lsk3dnet
from tests.recipes.lsk3dnet.test_own_data import RAW_IDS
from zerotrain.perception.ops.normals import scrambled_normals


@pytest.fixture
def run(tmp_path):
    """Runs a command on a config with these sections."""

    def command(sections, verb, *words, **settings):
        train = dict(steps=2, tensorboard=False)
        (tmp_path / "config.json").write_text(json.dumps(dict(engine=dict(backend="torch"), train=train) | sections))
        variables = {"ZEROTRAIN_CACHE": str(tmp_path / "cache")}
        return quick(verb, "config.json", *words, cwd=tmp_path, env=variables, **settings)

    return command


def contours(train, val, classes):
    return dict(
        model=dict(type="e2ec", **e2ec.SETTINGS | dict(classes=classes), max_detections=3, min_score=0.0),
        data=dict(train=dict(type="coco_contours", **train), val=dict(type="coco_contours", **val), batch_size=2),
        evaluation=dict(metric=dict(type="coco_mask_ap")),
    )


def test_e2ec_fine_tunes_the_authors_file_on_own_classes_and_names_them_in_loose_pictures(tmp_path, run):
    torch.save({"net": e2ec.authors_tensors().tensors, "optim": {"state": {}}, "epoch": 139}, tmp_path / "coco.pth")
    train = parts(tmp_path, {"nut": 0, "bolt": 1}, size=64)
    val = parts(tmp_path, {"bolt": 4})
    done = run(contours(train, val, 2), "train", "--work-dir", "run", "--finetune", "coco.pth")
    for words in ("the authors' E2EC", "2 of another shape: heat_head.2.weight", "nut (1), bolt (1)"):
        assert words in done.stdout + done.stderr
    assert "only in the model" not in done.stdout + done.stderr

    (tmp_path / "photos").mkdir()
    for name in "abc":
        Image.effect_noise((70, 40), 60).save(tmp_path / f"photos/{name}.jpg")
    absent = {"root": "absent"}
    run(
        contours(absent, absent, 2),
        "predict",
        "run/model.safetensors",
        "photos",
        "--out",
        "out",
        "--draw",
        "--nproc",
        2,
    )
    listing = COCO(tmp_path / "out/images.json")
    assert [category["name"] for category in listing.cats.values()] == ["nut", "bolt"]
    results = listing.loadRes(str(tmp_path / "out/segm_results.json"))
    assert {listing.imgs[key]["file_name"]: len(found) > 0 for key, found in results.imgToAnns.items()} == {
        f"{name}.jpg": True for name in "abc"
    }
    assert sorted(path.name for path in tmp_path.glob("out/pictures/*")) == [f"{name}.jpg.png" for name in "abc"]


def test_a_file_of_crowds_is_refused_before_the_first_step(tmp_path, run):
    crowds = parts(tmp_path, {"nut": 1}, {"iscrowd": 1}, size=64)
    one_message(run(contours(crowds, crowds, 1), "train", "--work-dir", "run", ok=False), "0.json", "crowds_as_objects")
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_lsk3dnet_predicts_the_labels_of_the_authors_network_from_their_file(tmp_path, run):
    authors = lsk3dnet.Authors()
    points = lsk3dnet.scan()
    normals = torch.from_numpy(scrambled_normals(points[:, :3].numpy()))
    # Random weights would otherwise give all points one class.
    mean = authors(points, normals).mean(0)
    authors.tensors["classifier.2.bias"] -= mean
    logits = authors(points, normals)
    saved = {"checkpoint": authors.tensors, "mask": {"spv_enc.0.v_enc.0.layers.0.weight": torch.ones(3, 3, 3, 4, 4)}}
    torch.save(saved, tmp_path / "authors.pt", _use_new_zipfile_serialization=False)
    for sequence in range(11, 22):
        (tmp_path / f"sequences/{sequence}/velodyne").mkdir(parents=True)
        points.numpy().tofile(tmp_path / f"sequences/{sequence}/velodyne/000000.bin")
    scans = dict(type="semantickitti", root=".", normals="scrambled")
    sections = dict(
        model=dict(type="lsk3dnet", **lsk3dnet.SETTINGS),
        data=dict(train=scans, batch_size=2),
        evaluation=dict(metric=dict(type="segmentation_iou", classes="semantickitti")),
    )
    words = ["predict", "authors.pt", "test", "--out", "out", "--nproc", 2]
    refused = run(sections, *words, "--cfg-options", "data.train.normals=surface", ok=False)
    one_message(refused, 'data.train.normals is "surface", but the weights have "scrambled"')
    run(sections, *words)
    run(sections, "predict", "authors.pt", "sequences/11", "--out", "out", "--draw")
    expected = np.array(RAW_IDS)[logits[:, 1:].argmax(1)].tolist()
    written = [
        np.fromfile(path, np.uint32).tolist() for path in tmp_path.glob("out/sequences/??/predictions/000000.label")
    ]
    assert len(set(expected)) > 1 and written == [expected] * 11
    assert (tmp_path / "out/pictures/11_000000.png").exists()


def test_own_nuscenes_tables_are_surveyed_trained_on_and_predicted(tmp_path, run):
    write_download(tmp_path, "yard")
    scans = dict(type="nuscenes_lidarseg", root=".", version="yard", val_scenes=["scene-0061"])
    scans["classes"] = dict(mud=[1], crane=[2, 3])
    sections = dict(
        model=dict(type="lsk3dnet", **lsk3dnet.SETTINGS | dict(num_labels=3)),
        data=dict(train=scans, val=scans | dict(split="val"), batch_size=2),
        evaluation=dict(metric=dict(type="segmentation_iou", classes=["mud", "crane"])),
    )
    done = run(sections, "train", "--work-dir", "run")
    assert "mud (4), crane (8)" in done.stdout + done.stderr
    run(sections, "predict", "run", "val", "--out", "out")
    written = {path.name: set(path.read_bytes()) <= {1, 2} for path in tmp_path.glob("out/lidarseg/val/*")}
    assert written == {"61_1_lidarseg.bin": True, "61_2_lidarseg.bin": True}
