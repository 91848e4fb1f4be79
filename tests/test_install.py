"""Installs into a new environment outside the checkout, as the README says."""

import json
import os
import subprocess
import sys

import pytest

from tests.launch import REPO, records, run

pytestmark = [pytest.mark.slow, pytest.mark.ci, pytest.mark.timeout(1800)]


def pip(folder, *words):
    """With the caller's own environment, which says where packages come from."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([folder / "env/bin/python", "-m", "pip", "install", "-q", *words], check=True, env=variables)


def installed(folder, *words, **settings):
    return run(folder / "env/bin/zerotrain", *words, cwd=folder, env={"PYTHONPATH": "", "PATH": os.defpath}, **settings)


def test_a_wheel_and_a_git_url_train_the_default_job(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, REPO], check=True)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip(tmp_path, (REPO / "requirements" / "torch.txt").read_text().strip())
    pip(tmp_path, next(tmp_path.glob("*.whl")))
    done = installed(tmp_path, "train", "--steps", 2, "--work-dir", "wheel")
    assert "warning" not in done.stdout + done.stderr and records(tmp_path / "wheel", "val")
    assert json.loads((tmp_path / "wheel/run.json").read_text())["optimizer"].endswith("FusedAdam")
    assert "pip install 'zerotrain[coco]'" in installed(tmp_path, "train", "e2ec/synthetic", ok=False).stderr
    assert "zerotrain[plot]" in installed(tmp_path, "train", "pointpillars/first_run", ok=False).stderr
    assert "--no-deps colossalai" in installed(tmp_path, "train", "--backend", "colossalai", ok=False).stderr

    pip(tmp_path, "--force-reinstall", "--no-deps", f"git+{REPO.as_uri()}")
    installed(tmp_path, "train", "--steps", 2, "--work-dir", "git")
    pip(tmp_path, "zerotrain[colossalai]")
    pip(tmp_path, "--no-deps", "colossalai==0.5.0")
    installed(tmp_path, "train", "gpt/synthetic", "--backend", "colossalai", "--steps", 2, "--work-dir", "colossal")
    assert json.loads((tmp_path / "colossal/run.json").read_text())["optimizer"].endswith("HybridAdam")
