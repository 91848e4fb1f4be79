"""`zerotrain plan` and `--memory`, in real processes, with peaks as the kernel counts them."""

import json
import re
import sys

import pytest

from tests.launch import free_port, records, run, zerotrain
from tests.memory.models import values
from tests.sampling import in_ci

# ru_maxrss covers every descendant. It is taken in a small process, as a child inherits its parent's at the fork.
PEAK = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:]); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr); sys.exit(status)"
)


def measured(*words, ok=True):
    done = run(sys.executable, "-c", PEAK, sys.executable, "-m", *words, ok=ok)
    return done, int(done.stderr.split()[-1]) * 1024


def write(tmp_path, settings):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    return tmp_path / "config.json"


def engine_of(folder):
    return json.loads((folder / "config.json").read_text())["engine"]


def test_the_papers_model_is_planned_without_allocating_it(tmp_path):
    settings = values(rows=1, batch=1, engine=dict(precision="bf16", half_weights=True))
    settings["model"] = dict(type="tests.memory.models:Square", layers=75, width=10_000)
    settings["data"]["train"]["width"] = 10_000
    flags = ["--nproc", 64, "--memory", "8GB", "--device", "cuda", "--json"]
    done, peak = measured("zerotrain", "plan", write(tmp_path, settings), *flags)
    plan = json.loads(done.stdout)
    states = {row["zero"]: round(row["model_state_bytes"] / 1e9, 1) for row in plan["choices"]}
    assert states == {0: 120, 1: 31.4, 2: 16.6, 3: 1.9}
    assert (plan["recommended"]["zero"], plan["recommended"]["offload"]) == (3, "none")
    assert peak < 2**30


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.ci), 2])
def test_the_least_budget_is_kept(tmp_path, ranks):
    config = write(tmp_path, values(rows=16384, batch=2, layers=6, inner="norm", picks_rows=True))
    train = ["zerotrain", "train", config, "--nproc", ranks, "--work-dir", tmp_path / "run", "--memory"]
    refused, _ = measured(*train, "100MiB", ok=False)
    least = int(re.search(r"least budget that would is (\d+)MiB", refused.stderr)[1])
    refused, _ = measured(*train, f"{least}MiB", ok=False)
    assert "BatchNorm sees fewer samples" in refused.stderr and "engine.accumulate=2 yourself" in refused.stderr
    _, peak = measured(*train, f"{least}MiB", "--cfg-options", "engine.accumulate=2")
    assert 0.85 * least < peak / 2**20 <= least
    assert engine_of(tmp_path / "run")["accumulate"] == 2 and engine_of(tmp_path / "run")["recompute"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["deepspeed", "colossalai", in_ci("torch")])
def test_a_planned_run_is_the_same_run_when_resumed_or_repeated(tmp_path, backend):
    config = write(tmp_path, values(rows=16384, batch=2, layers=6, inner="norm", engine=dict(backend=backend)))
    plain = json.loads(zerotrain("plan", config, "--json").stdout)["recommended"]
    budget = plain["peak_bytes"] - plain["activations_bytes"] // 4
    zerotrain("train", config, "--memory", budget, "--steps", 1, "--work-dir", tmp_path / "a")
    first = engine_of(tmp_path / "a")
    _, peak = measured("zerotrain", "train", config, "--memory", budget, "--resume", "--work-dir", tmp_path / "a")
    assert first["recompute"] and engine_of(tmp_path / "a") == first and peak <= budget
    zerotrain("train", tmp_path / "a" / "config.json", "--work-dir", tmp_path / "b")
    assert [line["loss"] for line in records(tmp_path / "a")] == [line["loss"] for line in records(tmp_path / "b")]


@pytest.mark.slow
@pytest.mark.ci
def test_ranks_under_a_launcher_follow_one_plan(tmp_path):
    config = write(tmp_path, values(rows=16384, batch=4, layers=6))
    launcher = ["torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    train = ["-m", "zerotrain", "train", config, "--memory", "900MiB", "--work-dir", tmp_path / "run"]
    done, peak = measured(*launcher, "--master-port", free_port(), *train)
    assert done.stdout.count("Plan for") == 1 and peak <= 900 * 2**20
    assert engine_of(tmp_path / "run")["accumulate"] > 1


@pytest.mark.slow
@pytest.mark.ci
def test_python_applies_a_budget_to_a_built_model(tmp_path):
    script = (
        "import sys, zerotrain; from tests.memory.models import Stack, values; "
        "config = values(rows=16384, batch=4, engine=dict(memory='800MiB')) | dict(model=Stack()); "
        "zerotrain.train(config, work_dir=sys.argv[1])"
    )
    done = run(sys.executable, "-c", PEAK, sys.executable, "-c", script, tmp_path / "run")
    assert int(done.stderr.split()[-1]) <= 800 * 1024 and engine_of(tmp_path / "run")["accumulate"] > 1
