"""`python -m benchmarks.gpu` and its bundle, as far as a CPU can show them."""

import functools
import os
import re
import shutil
import sys
import time
from contextlib import closing

import pytest

from benchmarks.gpu.table import Table
from benchmarks.harness.worker import Worker
from tests.launch import REPO, run
from tests.sampling import in_ci

GPU_TEST = "import pytest\n@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=pytest.mark.gpu)])\n"


def benchmark(*words, **settings):
    return run(sys.executable, "-m", "benchmarks.gpu", "--rehearse", *words, **settings).stdout


def results(out):
    return [line.strip("| ").rpartition("| ")[2] for line in out.splitlines() if line.startswith("| CPU")]


def test_a_row_that_raises_crashes_or_hangs_does_not_end_the_table(capsys):
    table = Table("CPU")
    table.start("Row", "Figure")
    with closing(Worker()) as worker:

        def measure(function, argument, seconds, _allowed):
            return [worker.call(function, argument, timeout=seconds)]

        for call in [(int, "x", None), (os._exit, 1, None), (time.sleep, 600, 0.1), (abs, -7, None)]:
            table.add(["a row"], functools.partial(measure, *call))
    out = capsys.readouterr().out
    raised, crashed, hung, _ = results(out)
    assert raised.startswith("failed: ValueError") and crashed.startswith("failed: BrokenProcessPool")
    assert hung == "cut short by the time budget" and out.endswith("| CPU | a row | 7 | ok |\n")
    assert table.ending == "2 of 4 rows failed, 1 of 4 rows cut short by the time budget"


@pytest.mark.slow
@pytest.mark.ci
def test_an_engine_that_fails_leaves_the_other_rows_and_parts(tmp_path):
    # With no compiler and no built kernel, bare DeepSpeed cannot run.
    variables = {"CXX": "no-such-compiler", "ZEROTRAIN_CACHE": str(tmp_path), "TMPDIR": str(tmp_path)}
    out = benchmark("--only", "peers,largest", "--backend", "deepspeed", env=variables, ok=False)
    outcomes = [result.partition(":")[0] for result in results(out)]
    assert outcomes == ["ok", "failed", "ok", "failed", "failed", "failed", "ok"]
    assert "no C++ compiler" in out and "peers: 4 of 6 rows failed\nlargest: passed" in out


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(("flags", "summary"), [(["-m", "gpu"], "1 deselected"), (["--rehearse-gpu"], "1 passed")])
def test_a_missing_package_stops_only_its_own_tests(tmp_path, flags, summary):
    shutil.copy(REPO / "tests" / "conftest.py", tmp_path)
    (tmp_path / "test_lacking.py").write_text("import a_package_that_is_missing")
    (tmp_path / "test_device.py").write_text(GPU_TEST + "def test_it(device): pass")
    out = run(sys.executable, "-m", "pytest", "-q", *flags, cwd=tmp_path, ok=False).stdout
    assert re.search(rf"(?=.*1 (skipped|passed))(?=.*{summary}).*1 error", out.splitlines()[-1]), out


def test_every_bundled_package_has_one_version():
    lines = [(REPO / "requirements" / name).read_text().splitlines() for name in ("bundle.txt", "lock.txt")]
    unpinned = {line for line in lines[0] if not line.startswith("#") and "==" not in line}
    assert unpinned and unpinned <= {line.partition("==")[0] for line in lines[1]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "percentages", "suites"), [in_ci(["--backend", "torch"], 6, 2), ([], 18, 4)], ids=["torch", "all"]
)
def test_the_command_rehearses(flags, percentages, suites):
    out = benchmark("--peak-tflops", 0.01, "--minutes", 30, *flags, timeout=900)
    assert "kernels: passed\ntests: passed\ntriton: passed\n3dssd: passed\npeers: passed\nlargest: passed" in out
    assert out.count("% |") == percentages and len(re.findall(r"\| \d+ passed", out)) == suites


@pytest.mark.slow
@pytest.mark.ci
def test_the_command_keeps_its_budget():
    out = benchmark("--minutes", 0, ok=False)
    assert set(results(out)) == {"cut short by the time budget"} and out.count("rows cut short") == 6
