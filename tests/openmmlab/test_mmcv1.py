"""The manual's way to bring a project over from mmcv 1, against mmcv 1's own runner."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import launch
from tests.openmmlab.conftest import ENVIRONMENT

pytestmark = [pytest.mark.slow, pytest.mark.ci]


@pytest.fixture(scope="module")
def project(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mmcv1") / "project"
    shutil.copytree(Path(__file__).with_name("old_project"), folder)
    manual = (launch.REPO / "docs/guides/mmengine.md").read_text()
    (folder / "bridge.py").write_text(re.search(r"```python\n(# bridge\.py.*?)```", manual, re.DOTALL)[1])
    run(python, "by_mmcv.py", ".", cwd=folder)
    return folder


def run(*words, **settings):
    return launch.run(*words, env={"PYTHONPATH": f"{launch.REPO}:{ENVIRONMENT / 'mmcv1'}"}, **settings)


def test_with_the_bridge_it_trains_as_under_mmcv(python, project):
    words = ["train", "old_config.py", "--work-dir", "run", "--backend", "deepspeed", "--zero", 3]
    done = run(python, "-m", "zerotrain", *words, "--cfg-options", "custom_imports.imports=[bridge]", cwd=project)
    assert "not honour" not in done.stderr
    weights = load_file(project / "run" / "model.safetensors")
    torch.testing.assert_close(weights, load_file(project / "model.safetensors"), rtol=0, atol=1e-5)
    expected = json.loads((project / "scores.json").read_text())["by_place"]
    assert launch.records(project / "run", "val")[-1]["by_place"] == pytest.approx(expected, abs=1e-4)


def test_without_it_the_error_leads_to_the_manual(python, project):
    words = ["train", "old_config.py", "--backend", "torch", "--cfg-options", "custom_imports.imports=[old_detector]"]
    done = run(python, "-m", "zerotrain", *words, cwd=project, ok=False)
    assert "mmcv 1's registries" in done.stderr and "Traceback" not in done.stderr
