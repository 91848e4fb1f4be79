import json
import subprocess
import sys
from pathlib import Path

import pytest

REPO = Path(__file__).parents[3]


def zerotrain(*arguments):
    subprocess.run([sys.executable, "-m", "zerotrain", *map(str, arguments)], cwd=REPO, check=True)


def last_scores(run):
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if line["split"] == "val"][-1]


@pytest.mark.slow
def test_it_reaches_90_percent_accuracy_on_its_real_training_scans(samples, tmp_path):
    config = "configs/lsk3dnet/overfit.py"
    data = ["--data-root", samples("semantickitti")]
    run = tmp_path / "run"
    zerotrain("train", config, *data, "--work-dir", run)
    assert last_scores(run)["accuracy"] >= 90
    zerotrain("eval", config, run, *data, "--draw", tmp_path / "pictures")
    assert len(list((tmp_path / "pictures").glob("*.png"))) == 4


@pytest.mark.slow
def test_it_learns_to_label_unseen_generated_streets(tmp_path):
    zerotrain("train", "configs/lsk3dnet/synthetic.py", "--work-dir", tmp_path / "run")
    assert last_scores(tmp_path / "run")["mIoU"] >= 80
