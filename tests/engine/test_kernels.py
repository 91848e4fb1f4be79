import shutil
import signal
import subprocess
import sys

import pytest
import torch

from tests.project import assert_same_weights
from tests.quick import Command, wait_for
from zerotrain.runtime.kernels import building, cuda_toolkit

NO_COMPILER = {"CXX": "no-such-compiler"}


@pytest.mark.parametrize("backend", ["deepspeed", "colossalai"])
def test_with_no_compiler_training_goes_on_with_torchs_adam_and_says_so(project, tmp_path, backend):
    project.configure({"engine.backend": backend, "engine.zero": 3})
    project.train(into="compiled")
    done = project.train("--nproc", 2, env=NO_COMPILER | {"ZEROTRAIN_CACHE": str(tmp_path / "empty")})
    assert project.info()["optimizer"] == "torch.optim.adamw.AdamW"
    for text in (done.stdout, project.info()["notes"][0], (project.run / "logs" / "rank0.log").read_text()):
        assert "no C++ compiler" in text and "torch's fused Adam" in text
    assert_same_weights(project.weights(), project.weights("compiled"), 1e-5)
    again = project.train(into="again", env=NO_COMPILER)
    assert project.info("again")["optimizer"].startswith(backend) and "Building" not in again.stderr


def test_a_failed_build_gives_one_line_and_keeps_the_compilers_output(tmp_path, capfd):
    def build():
        raise LookupError("Error building\nadam.cu:1: fatal error: no header")

    reason = building.load_kernel(tmp_path, "adam", build)
    assert "\n" not in reason and str(tmp_path / "adam.log") in reason
    assert "no header" in (tmp_path / "adam.log").read_text() and "no header" not in "".join(capfd.readouterr())


@pytest.mark.parametrize("version", ["13.0", "12.8"])
def test_pips_cuda_packages_fill_the_gaps_of_a_toolkit(tmp_path, monkeypatch, version):
    """Both layouts are installed, and the compiler must take the files of torch's own CUDA."""
    site = tmp_path / "site" / "nvidia"
    for package, major in [("cu13", 13), ("cusparse", 12), ("cuda_runtime", 12)]:
        for folder in ("include", "lib"):
            (site / package / folder).mkdir(parents=True)
        if package != "cuda_runtime":
            (site / package / "include" / "from_pip.h").write_text(f"#define MAJOR {major}\n")
        if package != "cusparse":
            library = site / package / "lib" / f"libcudart.so.{major}"
            source = f"int runtime_{major}() {{ return 0; }}"
            subprocess.run(["c++", "-shared", "-x", "c++", "-", "-o", library], input=source.encode(), check=True)
    (site / "__init__.py").touch()
    monkeypatch.syspath_prepend(site.parent)
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", None)
    for name, value in cuda_toolkit.search_paths(tmp_path / "links").items():
        monkeypatch.setenv(name, value)
    major = version.partition(".")[0]
    source = f"#include <from_pip.h>\nstatic_assert(MAJOR == {major});\n"
    source += f"int runtime_{major}();\nint main() {{ return runtime_{major}(); }}"
    subprocess.run(["c++", "-x", "c++", "-", "-lcudart", "-o", tmp_path / "program"], input=source.encode(), check=True)


@pytest.mark.slow
@pytest.mark.ci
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
