"""The shipped configs learn, through the command line."""

import json
import subprocess
import sys

import pytest

from tests.conftest import REPO

pytestmark = pytest.mark.slow


def final_scores(config, folder, *flags):
    command = ["train", REPO / "configs/motion" / config, "--backend", "torch", "--work-dir", folder, *flags]
    subprocess.run([sys.executable, "-m", "zerotrain", *command], check=True, cwd=REPO)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == "val"][-1]


def test_it_halves_the_constant_velocity_error_on_unseen_scenes(tmp_path):
    scores = final_scores("synthetic.py", tmp_path / "run")
    for group in ("", "vehicle/8s/", "pedestrian/8s/", "cyclist/8s/"):
        assert scores[f"{group}minFDE"] < scores[f"{group}constant_velocity_FDE"] / 2


def test_it_overfits_the_real_training_scenario(samples, tmp_path):
    scores = final_scores("overfit.py", tmp_path / "run", "--data-root", samples("waymo"))
    assert scores["constant_velocity_FDE"] > 4
    assert scores["minFDE"] < 0.3
    assert scores["miss_rate"] == 0
