"""What a start records, and what it keeps out of a folder that people share."""

import subprocess
import sys
import types

import pytest

from tests.project import files_with
from zerotrain.training.run import provenance


def git(folder, *words):
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *words], cwd=folder, check=True)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(folder, files):
    write(folder, files)
    git(folder, "init", "-q")
    git(folder, "add", "--force", ".")
    git(folder, "commit", "-qm", "first")


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Record a start in `code/src`, with these modules of that folder loaded."""

    def recorded(*modules):
        monkeypatch.chdir(tmp_path / "code" / "src")
        for name in modules:
            monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(__file__=f"{tmp_path}/code/src/{name}.py"))
        provenance.record_start(tmp_path / "start", [], [])
        return tmp_path / "start"

    return recorded


def test_ignored_and_secret_files_stay_out_and_the_diff_still_applies(tmp_path, record):
    code = tmp_path / "code"
    private = [".env", "src/.env.local", "a b/[x].KEY", "src/keys.py", "private/é.txt", "src/my_secrets.py"]
    commit(
        code, {".gitignore": "keys.py\nprivate/\n", "src/net.py": "a\n", "é b.md": "a\n"} | dict.fromkeys(private, "")
    )
    write(code, {"src/net.py": "b\n", "é b.md": "b\n"} | dict.fromkeys(private, "PLANTED\n"))
    git(code, "config", "color.ui", "always")
    start = record("net", "keys", "my_secrets")
    assert not files_with(start, "PLANTED")
    assert [path.name for path in (start / "source").iterdir()] == ["net.py"]
    assert all(name in (start / "left_out.txt").read_text() for name in private)
    git(code, "checkout", "-q", ".")
    git(code, "apply", start / "git.diff")
    assert (code / "src/net.py").read_text() == (code / "é b.md").read_text() == "b\n"


def test_secrets_in_the_source_and_the_diff_are_masked_and_the_rest_still_applies(tmp_path, record):
    code = tmp_path / "code"
    key = "-----BEGIN PRIVATE KEY-----\nPLANTEDPLANTEDPLANTED\nPLANTEDPLANTEDPLANTE==\n-----END PRIVATE KEY-----\n"
    commit(code, {"src/net.py": "", "job.sh": "", "é.yaml": "", "notes.md": "", "src/old.py": 'TOKEN = "PLANTED"\n'})
    net = 'login(token="PLANTED", eos_token="end")\nload(\n    token=token\n)\n'
    job = "export HF_TOKEN=PLANTED\npython train.py --api-key PLANTED --cfg-options model.token=PLANTED max_tokens=5\n"
    write(code, {"src/net.py": net, "job.sh": job, "é.yaml": "password: PLANTED\n", "notes.md": key, "src/old.py": ""})
    start = record("net")
    assert not files_with(start, "PLANTED")
    assert '-TOKEN = "{{secret}}"' in (start / "masked.diff").read_text()
    assert "src/old.py: it is in masked.diff" in (start / "left_out.txt").read_text()
    git(code, "checkout", "-q", ".")
    git(code, "apply", start / "git.diff")
    assert (code / "job.sh").read_text() == job.replace("PLANTED", "{{secret}}")
    for copy in (code / "src/net.py", start / "source/net.py"):
        assert copy.read_text() == net.replace("PLANTED", "{{secret}}")


def test_the_size_limits_keep_the_small_changes(tmp_path, record):
    line = "0123456789" * 10 + "\n"
    large = {"table.csv": line * 11_000, "src/weights.py": line * 11_000} | {f"{i}.txt": line * 9000 for i in range(12)}
    commit(tmp_path / "code", dict.fromkeys([*large, "src/net.py"], ""))
    write(tmp_path / "code", large | {"src/net.py": "small\n"})
    start = record("net", "weights")
    assert 9 * 2**20 < (start / "git.diff").stat().st_size <= 10 * 2**20
    assert "+small" in (start / "git.diff").read_text() and not (start / "source" / "weights.py").exists()
    left_out = (start / "left_out.txt").read_text().splitlines()
    assert len(left_out) == 4 and all("over the limit" in line for line in left_out)
    git(tmp_path / "code", "apply", "--reverse", "--check", start / "git.diff")


def test_nothing_is_copied_when_git_cannot_say_what_is_ignored(tmp_path, record, monkeypatch):
    commit(tmp_path / "code", {"src/net.py": "PLANTED"})
    monkeypatch.setenv("PATH", "")
    start = record("net")
    assert not files_with(start, "PLANTED") and "git could not say" in (start / "left_out.txt").read_text()


def test_a_run_stores_references_and_resumes_with_them(project, monkeypatch):
    (project.folder / "mine.py").write_text(
        "from tests.toy import Points\n"
        "def Data(token):\n    assert token.lower().startswith('planted')\n    return Points()\n# PLANTED-first\n"
    )
    project.configure({"data.train": dict(type="mine:Data", token="{{$DEMO_TOKEN:none}}"), "train.tensorboard": True})
    done = project.train(env=dict(DEMO_TOKEN="PLANTED-first"))
    again = ["train", "run/config.json", "--work-dir", "run", "--resume", "--steps", 6]
    resumed = project.zerotrain(*again, env=dict(DEMO_TOKEN="PLANTED-second"))
    assert project.saved() == [4, 6] and "warning" not in resumed.stdout + resumed.stderr
    assert not files_with(project.run / "starts" / "step_00000000", "PLANTED-first")
    assert {path.name for path in files_with(project.run, "PLANTED")} == {"mine.py"}
    assert not files_with(project.run, "PLANTED-second") and "PLANTED" not in done.stdout + done.stderr
    assert "environment variable DEMO_TOKEN" in project.zerotrain(*again, ok=False).stderr
