"""A transformers model on a simulated GPU, with no network."""

import sys

import pytest

from tests import launch
from tests.integrations import tiny_transformers
from tests.simulated_gpu.support import needs_simulator, simulated


@pytest.mark.slow
@pytest.mark.ci
@needs_simulator
def test_a_local_model_trains_and_evaluates_with_no_kernel_from_the_hub(tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("kernels", reason="without it, transformers fetches none")
    config = tiny_transformers.write(tmp_path) / "gpt2.json"
    words = ["-m", "zerotrain", "train", config, "--backend", "torch", "--cfg-options", "train.tensorboard=False"]
    # An empty cache, so that no kernel from an earlier download can answer.
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    simulated(1, *words, "--work-dir", tmp_path / "gpu", env=offline)
    launch.run(sys.executable, *words, "--work-dir", tmp_path / "cpu", env=offline)
    on_gpu, on_cpu = (launch.records(tmp_path / name, "val")[-1] for name in ("gpu", "cpu"))
    assert on_gpu["loss"] == pytest.approx(on_cpu["loss"], rel=1e-5)
