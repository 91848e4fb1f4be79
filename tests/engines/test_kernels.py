import shutil
import signal

import pytest

from tests.project import assert_same_weights, one_message
from tests.quick import Command, wait_for

NO_COMPILER = {"CXX": "no-such-compiler"}


@pytest.mark.parametrize("backend", ["deepspeed", "colossalai"])
def test_with_no_compiler_training_goes_on_with_torchs_adam_and_says_so(project, tmp_path, backend):
    project.configure({"engine.backend": backend, "engine.zero": 2})
    project.train(into="compiled")
    done = project.train("--nproc", 2, env=NO_COMPILER | {"ZEROTRAIN_CACHE": str(tmp_path / "empty")})
    assert project.info()["optimizer"] == "torch.optim.adamw.AdamW"
    for text in (done.stdout, project.info()["notes"][0], (project.run / "logs" / "rank0.log").read_text()):
        assert "no C++ compiler" in text and "torch's fused Adam" in text
    assert_same_weights(project.weights(), project.weights("compiled"), 1e-5)
    again = project.train(into="again", env=NO_COMPILER)
    assert project.info("again")["optimizer"].startswith(backend) and "Building" not in again.stderr


def test_gemini_without_its_kernel_is_refused(project, tmp_path):
    variables = NO_COMPILER | {"ZEROTRAIN_CACHE": str(tmp_path / "empty")}
    one_message(project.train("--backend", "colossalai", "--zero", 3, env=variables, ok=False), "Install g++", "zero=2")


@pytest.mark.slow
def test_a_killed_build_does_not_hang_the_next_run(project, tmp_path):
    cache = tmp_path / "cache"
    variables = {"ZEROTRAIN_CACHE": str(cache)}
    killed = Command("train", "toy.json", "--backend", "deepspeed", cwd=project.folder, env=variables)
    wait_for(lambda: list(cache.rglob("build.ninja")))
    killed.signal(signal.SIGKILL, whole_group=True)
    assert "Building the fused_adam kernel" in killed.wait().stderr
    assert list(cache.rglob("lock")), "torch's own lock file, which would hang it"
    done = project.train("--backend", "deepspeed", "--nproc", 2, env=variables)
    assert done.stderr.count("Building") == 1 and project.info()["optimizer"].endswith("FusedAdam")
    shutil.rmtree(cache)
