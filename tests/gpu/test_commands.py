"""The commands and the Python API on simulated GPUs, against the same job on the CPU."""

import itertools
import json
import statistics

import pytest

from tests.launch import REPO, records
from tests.project import assert_same_weights, one_message
from tests.quick import quick
from tests.sampling import in_ci
from tests.simulated_gpu.support import needs_simulator, simulated
from zerotrain.engine.backends.support import BACKENDS

pytestmark = needs_simulator
slow, ci = pytest.mark.slow, pytest.mark.ci

WITH_A_LAMBDA = """
_base_ = "toy.json"
data = dict(workers=1)
engine = dict(tf32=True, cudnn_benchmark=True)


def note(run):
    import torch

    switches = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark
    (run.work_dir / "switches.txt").write_text(str(switches))


hooks = [dict(type="types:SimpleNamespace", after_train=lambda run: note(run))]
"""

WITH_NO_MAIN_GUARD = """
import threading
import torch
import zerotrain
from tests.toy import Points

class Net(torch.nn.Linear):
    def forward(self, batch):
        return super().forward(batch["x"]).square().mean()

def refuse():
    raise type("NVMLError_NotSupported", (Exception,), {})()

print("the script starts")
torch.cuda.utilization, points = refuse, Points()
points.cannot_be_pickled = threading.Lock()
config = dict(model=Net(5, 1), data=dict(train=points, batch_size=2), train=dict(steps=2, tensorboard=False))
zerotrain.train(config | dict(engine=dict(backend="torch", memory="8GiB")), work_dir="run")
"""


def on_gpus(project, gpus, *words, **settings):
    return simulated(gpus, "-m", "zerotrain", *words, cwd=project.folder, **settings)


@slow
@ci
def test_a_config_with_a_lambda_trains_on_new_ranks_with_its_switches(project):
    project.configure({"model.fault": "tf32", "engine.keep_fp32": ["noise"]})
    project.train(into="cpu")
    (project.folder / "own.py").write_text(WITH_A_LAMBDA)
    assert "TF32" in on_gpus(project, 2, "train", "own.py", "--nproc", 2, "--work-dir", "run").stdout
    assert (project.run / "switches.txt").read_text() == "(True, True)"
    assert [project.info()[key] for key in ("communication", "tf32", "cudnn_benchmark")] == ["nccl", True, True]
    assert [project.info("cpu")[key] for key in ("tf32", "cudnn_benchmark")] == [False, False]
    assert_same_weights(project.weights(), project.weights("cpu"), 1e-5)


@slow
@ci
def test_a_config_with_a_lambda_is_verified_without_tf32_and_benched_and_planned(project):
    (project.folder / "own.py").write_text(WITH_A_LAMBDA)

    def answer(*words):
        return json.loads(on_gpus(project, 2, *words, "--backend", "torch", "--nproc", 2, "--json").stdout)

    strict = "model.fault=tf32"
    assert "TF32 is on" in on_gpus(project, 1, "train", "own.py", "--cfg-options", strict, ok=False).stderr
    assert answer("verify", "own.py", "--zero", 3, "--cfg-options", strict)["results"][0]["result"] == "same"
    assert answer("bench", "own.py", "--steps", 2, "--warmup", 1, "--repeats", 1)["rows"][0]["status"] == "ok"
    assert answer("plan", "own.py")["device"] == "cuda"


@slow
@ci
def test_a_budget_works_from_a_script_with_no_main_guard(project):
    (project.folder / "script.py").write_text(WITH_NO_MAIN_GUARD)
    done = simulated(1, "script.py", cwd=project.folder)
    assert done.stdout.count("the script starts") == 1 and "Plan for 8" in done.stdout
    assert project.info()["finished"] and "peak_gpu_mib" in project.records()[-1]


@slow
@ci
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_run_moves_from_the_cpu_to_gpus_and_back(project, backend):
    project.train("--steps", 6, into="unbroken")
    project.train("--steps", 2)
    flags = ["--work-dir", "run", "--resume", "--backend", backend, "--zero", 3, "--nproc", 2]
    on_gpus(project, 2, "train", "toy.json", "--steps", 4, *flags)
    assert (project.info()["device"], project.info()["resumed_from_step"]) == ("simulated GPU", 2)
    project.train("--steps", 6, "--resume")
    assert (project.info()["device"], project.info()["resumed_from_step"]) == ("cpu", 4)
    assert_same_weights(project.weights(), project.weights("unbroken"), 1e-5)


@slow
@ci
def test_two_ranks_on_one_gpu_are_refused(project):
    words = ["--standalone", "--local-addr", "127.0.0.1", "--nproc_per_node", 2, REPO / "launch/train.py", "toy.json"]
    done = simulated(1, "-m", "torch.distributed.run", *words, cwd=project.folder, ok=False)
    assert done.stderr.count("Ranks 0 and 1 have the same GPU") == 1
    one_message(on_gpus(project, 1, "train", "toy.json", "--nproc", 2, ok=False), "needs 2 GPUs")


@slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("backend", "zero", "steps"), [in_ci("deepspeed", 3, 1), *itertools.product(BACKENDS, [2, 3], [20])]
)
def test_3dssd_learns_from_real_frames_as_on_the_cpu(samples, tmp_path, backend, zero, steps):
    words = ["train", "3dssd/kitti", "--data-root", samples("kitti"), "--backend", backend, "--zero", zero]
    words += ["--nproc", 2, "--batch-size", 2, "--steps", steps]
    words += ["--cfg-options", "data.val=None", "evaluation.every_steps=None", "--work-dir"]
    simulated(2, "-m", "zerotrain", *words, tmp_path / "gpu", timeout=1200)
    quick(*words, tmp_path / "cpu", cwd=REPO)
    gpu, cpu = ([record["loss"] for record in records(tmp_path / run)] for run in ("gpu", "cpu"))
    assert gpu[0] == pytest.approx(cpu[0], rel=1e-4)
    if steps > 10:
        # The points that are sampled depend on the weights, so rounding soon sends two runs different ways.
        assert statistics.mean(gpu[10:]) == pytest.approx(statistics.mean(cpu[10:]), rel=0.25)
        assert statistics.mean(gpu[10:]) < 0.8 * statistics.mean(gpu[:10])
