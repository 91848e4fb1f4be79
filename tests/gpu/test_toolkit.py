"""A GPU whose machine has no CUDA toolkit, or one of another version. The engines' own builders are in place."""

import json

import pytest

from tests.launch import REPO
from tests.simulated_gpu.support import needs_simulator, simulated

pytestmark = needs_simulator
slow, ci = pytest.mark.slow, pytest.mark.ci

MISSING, TOO_OLD = "no CUDA toolkit was found", "the CUDA toolkit is 11.8 and torch was built for 13.0"
# A torch that is built for the CPU does not read the variable.
MAIN = """
import os, sys, torch.utils.cpp_extension, zerotrain.cli
torch.utils.cpp_extension.CUDA_HOME = os.environ["CUDA_HOME"] or None
sys.exit(zerotrain.cli.main())
"""


@pytest.fixture
def zerotrain(project):
    """`zerotrain(reason, *words)` runs the command on a machine where that reason holds."""
    (project.folder / "main.py").write_text(MAIN)
    nvcc = project.folder / "cuda" / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.8, V11.8.89'\n")
    nvcc.chmod(0o755)

    def run(reason, *words, **settings):
        home = str(nvcc.parent.parent) if reason == TOO_OLD else ""
        variables = {"CUDA_HOME": home, "ZEROTRAIN_CACHE": str(project.folder / "cache")}
        return simulated(1, "--build-kernels", "main.py", *words, cwd=project.folder, env=variables, **settings)

    return run


def assert_fell_back(done, project, reason):
    said = [line for line in (done.stdout + done.stderr).splitlines() if " toolkit" in line or "Building" in line]
    assert len(said) == 1 and reason in said[0] and "CUDA_HOME" in said[0] and "torch's fused Adam" in said[0], said
    assert "Traceback" not in done.stderr and project.info()["optimizer"] == "torch.optim.adamw.AdamW"
    assert (project.run / "model.safetensors").exists()


@slow
@ci
def test_with_no_toolkit_the_default_job_trains_and_says_why(project):
    words = [REPO / "launch" / "train.py", "--steps", 2, "--work-dir", project.run]
    done = simulated(1, "--build-kernels", *words, env={"ZEROTRAIN_CACHE": str(project.folder / "cache")})
    assert_fell_back(done, project, MISSING)


@pytest.mark.parametrize(
    ("backend", "zero", "offload", "reason"),
    [
        pytest.param("deepspeed", 2, "none", TOO_OLD, marks=(slow, ci)),
        pytest.param("colossalai", 2, "optimizer", MISSING, marks=slow),
        pytest.param("colossalai", 3, "none", TOO_OLD, marks=slow),
    ],
)
def test_training_goes_on_and_says_why(zerotrain, project, backend, zero, offload, reason):
    project.configure({"engine.backend": backend, "engine.zero": zero, "engine.offload": offload})
    assert_fell_back(zerotrain(reason, "train", "toy.json", "--work-dir", "run"), project, reason)


@slow
@ci
def test_the_doctor_names_a_toolkit_of_another_version(zerotrain):
    findings = json.loads(zerotrain(TOO_OLD, "doctor", "--no-ranks", "--json").stdout)["findings"]
    compiler = next(finding for finding in findings if finding["check"] == "compiler")
    assert compiler["status"] == "warning" and TOO_OLD in compiler["detail"] and "CUDA_HOME" in compiler["fix"]


@slow
@ci
def test_deepspeeds_offload_needs_no_toolkit(zerotrain, project):
    project.configure({"engine.backend": "deepspeed", "engine.zero": 3, "engine.offload": "optimizer"})
    zerotrain(MISSING, "train", "toy.json", "--work-dir", "run")
    assert project.info()["optimizer"].endswith("DeepSpeedCPUAdam") and not project.info()["notes"]
