"""The recipe through the command line."""

import json
from operator import itemgetter

import pytest
from safetensors.torch import save_file

from tests.launch import REPO, records
from tests.perception.datasets.coco_files import write_coco
from tests.perception.metrics.coco_replay import Replay
from tests.quick import quick

KNOWN_AP = pytest.approx((0.407299, 0.726108), abs=1e-6)


def zerotrain(*arguments, succeeds=True):
    return quick(*arguments, "--backend", "torch", cwd=REPO, ok=succeeds)


@pytest.fixture
def replay(samples, tmp_path):
    """A config whose model replays the sample results, with weights beside it."""
    root = samples("coco")
    config = tmp_path / "replay.json"
    results = str(root / "results/val2017_synthetic_segm.json")
    images = {"type": "coco_contours", "root": str(root), "split": "val", "size": 32}
    settings = {
        "model": {"type": "tests.perception.metrics.coco_replay:Replay", "results": results},
        "data": {"train": images, "val": images, "batch_size": 3},
        "train": {"steps": 1},
        # The 50 images divide neither among the ranks nor into batches.
        "evaluation": {"metric": {"type": "coco_mask_ap"}, "batch_size": 4},
    }
    config.write_text(json.dumps(settings))
    save_file(Replay(results).state_dict(), config.with_suffix(".safetensors"))
    return config


@pytest.mark.parametrize("ranks", [1, 3])
def test_eval_gives_the_known_mask_ap_and_writes_each_result_once(replay, tmp_path, ranks):
    weights = replay.with_suffix(".safetensors")
    # Scoring must not load the training annotations.
    options = ["--results", tmp_path, "--json", "--cfg-options", "data.train.annotations=absent.json"]
    scores = json.loads(zerotrain("eval", replay, weights, "--nproc", ranks, *options).stdout)
    assert (scores["AP"], scores["AP50"]) == KNOWN_AP
    replayed = Replay(json.loads(replay.read_text())["model"]["results"]).results
    written = Replay(tmp_path / "segm_results.json").results
    assert sorted(written, key=itemgetter("score")) == sorted(replayed, key=itemgetter("score"))


@pytest.mark.slow
@pytest.mark.ci
def test_training_on_three_ranks_logs_the_known_mask_ap(replay, tmp_path):
    zerotrain("train", replay, "--nproc", 3, "--work-dir", tmp_path / "run")
    (scores,) = records(tmp_path / "run", "val")
    assert (scores["AP"], scores["AP50"]) == KNOWN_AP


@pytest.mark.slow
@pytest.mark.ci
def test_odd_annotations_train_on_ranks_with_no_targets_and_then_fine_tune(tmp_path):
    _, folder = write_coco(tmp_path)
    model = ["model.classes=3", "model.widths=[4,4,4,4,4,4]", "model.head_width=8", "model.refiner_width=4"]
    options = [*model, "model.dml_start_epoch=0", "data.train.size=64", "data.val.split=train", "data.workers=0"]
    common = ["--data-root", tmp_path, "--batch-size", 2, "--steps", 5, "--cfg-options", *options]

    alone = zerotrain("train", "e2ec/coco", "--work-dir", tmp_path / "one", *common)
    assert "crowds (2), empty segmentations (2)" in alone.stdout + alone.stderr
    zerotrain("train", "e2ec/coco", "--work-dir", tmp_path / "two", "--nproc", 2, *common)
    one, two = ([line["loss"] for line in records(tmp_path / run, "train")] for run in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-3)

    zerotrain("train", "e2ec/coco_finetune", "--work-dir", tmp_path / "tuned", "--finetune", tmp_path / "two", *common)
    assert json.loads((tmp_path / "tuned/run.json").read_text())["optimizer"].endswith("SGD")
    assert records(tmp_path / "tuned", "train")[0]["loss"] < one[0]

    (folder / "grey.jpg").write_bytes((folder / "grey.jpg").read_bytes()[:200])
    refused = zerotrain("train", "e2ec/coco", "--work-dir", tmp_path / "cut", *common, "data.workers=1", succeeds=False)
    assert "grey.jpg" in refused.stderr
    assert "Traceback" not in refused.stderr
