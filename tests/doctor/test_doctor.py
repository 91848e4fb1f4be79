"""The doctor finds real faults, and names their fixes."""

import json
import sys

import numpy as np
import pytest

from tests import launch
from zerotrain.config.read.resolving import check_config
from zerotrain.doctor.data import check_data
from zerotrain.doctor.machine import check_machine
from zerotrain.doctor.smoke_tests import diagnose, try_engine
from zerotrain.engine.backends import support

SCANS = """
import pathlib, numpy

class Scans:
    def __init__(self, root):
        print("a data set that talks")
        self.files = sorted(pathlib.Path(root).glob("*.bin"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return numpy.fromfile(self.files[index], numpy.float32).reshape(-1, 4)
"""


def by_check(findings):
    return {finding.check: finding for finding in findings}


def test_the_command_runs_two_ranks_and_names_each_bad_file(tmp_path):
    for name, values in dict(a=np.ones(8), b=np.ones(7), c=np.full(4, np.nan), d=np.ones(2)).items():
        values.astype(np.float32).tofile(tmp_path / f"{name}.bin")
    (tmp_path / "scans.py").write_text(SCANS)
    config = dict(model=dict(type="gpt"), data=dict(train=dict(type="scans:Scans"), batch_size=2), train=dict(steps=1))
    (tmp_path / "job.json").write_text(json.dumps(config))
    words = [tmp_path / "job.json", "--data-root", tmp_path, "--backend", "torch", "--json"]
    report = json.loads(launch.zerotrain("doctor", *words, ok=False, env={"CUDA_VISIBLE_DEVICES": ""}).stdout)
    found = {finding["check"]: finding for finding in report["findings"]}
    assert not report["ok"] and found["2 ranks on torch"]["status"] == "ok" and "data.train[0]" not in found
    for index, name, status in [(1, "b.bin", "failed"), (2, "c.bin", "warning"), (3, "d.bin", "failed")]:
        assert name in found[f"data.train[{index}]"]["detail"] and found[f"data.train[{index}]"]["status"] == status
    assert "3 bad" in found["data.train"]["detail"]


def test_a_split_that_cannot_be_opened_does_not_hide_the_other(tmp_path):
    data = dict(train=dict(type="text", root=str(tmp_path)), val=dict(type="synthetic_tokens"), batch_size=1)
    found = by_check(check_data(check_config(dict(model=dict(type="gpt"), data=data, train=dict(steps=1))), 5))
    assert found["data.train"].status == "failed" and str(tmp_path) in found["data.train"].detail
    assert (found["data.val"].status, found["data.val"].detail) == ("ok", "read 5 of 100,000 samples")


def test_faults_of_the_machine_come_with_their_fixes(tmp_path, monkeypatch):
    (tmp_path / "a_file").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ZEROTRAIN_CACHE", str(tmp_path / "a_file"))
    monkeypatch.delenv("CXX", raising=False)
    for module in ("colossalai", "pycocotools"):
        monkeypatch.setitem(sys.modules, module, None)
    found = by_check(check_machine(["torch", "colossalai"]))
    assert found["compiler"].status == "warning" and "g++" in found["compiler"].fix
    assert found["launcher torchrun"].fix.startswith("export PATH=")
    assert found["cache"].status == "failed" and "ZEROTRAIN_CACHE" in found["cache"].fix
    assert found["colossalai"].fix == support.INSTALL["colossalai"]
    assert found["extra coco"].fix == "pip install 'zerotrain[coco]'"


def test_a_broken_engine_gets_its_install_command(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import a_library_that_is_gone")
    monkeypatch.chdir(tmp_path)
    finding = next(try_engine("torch", 60))
    assert (finding.status, finding.fix) == ("failed", support.INSTALL["torch"])
    assert "a_library_that_is_gone" in finding.detail


def test_an_engine_that_hangs_is_given_up(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import time; time.sleep(600)")
    monkeypatch.chdir(tmp_path)
    assert next(try_engine("torch", 1)).detail == "no result within 1 s"


def test_an_unknown_failure_gets_the_command_that_shows_it():
    finding = diagnose("trial", "torch", 'Traceback (most recent call last):\n  File "x.py"\nValueError: {odd}')
    assert finding.detail == "ValueError: {odd}" and "--nproc 2 --backend torch" in finding.fix


@pytest.mark.slow
@pytest.mark.ci
def test_every_installed_engine_passes():
    findings = json.loads(launch.zerotrain("doctor", "--json").stdout)["findings"]
    trials = [finding["status"] for finding in findings if finding["check"].startswith("2 ranks")]
    assert trials == ["ok"] * sum(map(support.is_installed, support.BACKENDS))
