"""An engine's facts are read without importing it, and a version that the adapters are not for is refused."""

import sys
import tomllib

import pytest

from tests import launch
from zerotrain.config.schema import EngineConfig
from zerotrain.doctor.machine import check_machine
from zerotrain.engine.backends import support
from zerotrain.errors import InputError


def put_first_on_path(folder, monkeypatch, package, version):
    record = folder / f"{package}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(folder)


def test_the_facts_import_no_engine():
    script = "import sys, zerotrain.engine.backends.support as s; print(*(set(s.BACKENDS) & set(sys.modules)), end='')"
    assert launch.run(sys.executable, "-c", script).stdout == ""


@pytest.mark.parametrize(
    ("backend", "version", "command"),
    [
        ("deepspeed", "0.21.0", "pip install deepspeed==0.20.3"),
        ("colossalai", "0.4.9", "--no-deps colossalai==0.5.0"),
        ("torch", "2.4.1+cpu", "pip install 'torch>=2.5.1'"),
    ],
)
def test_another_version_is_refused_with_the_install_line(tmp_path, monkeypatch, backend, version, command):
    put_first_on_path(tmp_path, monkeypatch, backend, version)
    with pytest.raises(InputError) as refused:
        support.check(EngineConfig(backend=backend))
    assert version in str(refused.value) and command in str(refused.value)
    finding = next(finding for finding in check_machine([backend]) if finding.check == backend)
    assert finding.status == "failed" and command in finding.fix


@pytest.mark.parametrize(("backend", "version"), [("deepspeed", "0.20.3+1a2b3c4"), ("torch", "2.10.0a0+nv25.11")])
def test_a_local_build_of_a_right_version_is_taken(tmp_path, monkeypatch, backend, version):
    put_first_on_path(tmp_path, monkeypatch, backend, version)
    assert support.installed_version(backend) == version and support.wrong_version(backend) is None


def test_the_versions_are_those_that_get_installed():
    project = tomllib.loads((launch.REPO / "pyproject.toml").read_text())["project"]
    assert f"torch>={support.facts('torch').version}" in project["dependencies"]
    assert f"deepspeed=={support.facts('deepspeed').version}" in project["dependencies"]
    assert f"colossalai=={support.facts('colossalai').version}" in (launch.REPO / "requirements/install.sh").read_text()
