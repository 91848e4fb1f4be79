"""The shipped small configs learn, through the command line."""

import pytest

from tests.launch import REPO, records
from tests.quick import quick
from tests.sampling import in_ci

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def last_scores(config, run, *flags):
    quick("train", config, "--backend", "torch", "--work-dir", run, *flags, cwd=REPO, timeout=1800)
    return records(run, "val")[-1]


def pictures_of(config, run, data_root):
    folder = run.with_name("pictures")
    quick("eval", config, run, "--data-root", data_root, "--draw", folder, cwd=REPO)
    return list(folder.glob("*.png"))


def halves_the_constant_velocity_error(scores):
    groups = ("", "vehicle/8s/", "pedestrian/8s/", "cyclist/8s/")
    return all(scores[f"{group}minFDE"] < scores[f"{group}constant_velocity_FDE"] / 2 for group in groups)


def fits_the_scenario(scores):
    return scores["constant_velocity_FDE"] > 4 and scores["minFDE"] < 0.3 and scores["miss_rate"] == 0


def finds_the_moderate_cars(scores):
    return scores["Car/3d/moderate/recall"] >= 80


HAS_LEARNT = {
    "e2ec/synthetic": lambda scores: scores["AP75"] >= 0.7,
    "lsk3dnet/synthetic": lambda scores: scores["mIoU"] >= 80,
    "motion/synthetic": halves_the_constant_velocity_error,
    "3dssd/overfit": finds_the_moderate_cars,
    "e2ec/overfit": lambda scores: scores["AP50"] >= 0.5,
    "lsk3dnet/overfit": lambda scores: scores["accuracy"] >= 90,
    "motion/overfit": fits_the_scenario,
    "pointpillars/overfit": finds_the_moderate_cars,
}


@pytest.mark.parametrize("config", ["e2ec/synthetic", in_ci("lsk3dnet/synthetic"), "motion/synthetic"])
def test_it_learns_generated_scenes_that_it_has_not_seen(tmp_path, config):
    scores = last_scores(config, tmp_path / "run")
    assert HAS_LEARNT[config](scores), scores


@pytest.mark.parametrize(
    ("config", "data", "precision"),
    [
        ("3dssd/overfit", "kitti", "fp32"),
        ("3dssd/overfit", "kitti", "bf16"),
        ("pointpillars/overfit", "kitti", "fp32"),
        in_ci("e2ec/overfit", "coco", "fp32"),
        ("lsk3dnet/overfit", "semantickitti", "fp32"),
        ("motion/overfit", "waymo", "fp32"),
    ],
)
def test_it_overfits_real_samples(samples, tmp_path, config, data, precision):
    run = tmp_path / "run"
    scores = last_scores(config, run, "--data-root", samples(data), "--precision", precision)
    assert HAS_LEARNT[config](scores), scores
    if data == "coco":
        names = sorted(int(path.stem) for path in pictures_of(config, run, samples(data)))
        assert names == [12448, 86408, 173350, 562150]
    if data == "semantickitti":
        assert len(pictures_of(config, run, samples(data))) == 4
