"""The launches that the integrations' tests share."""

import json
import sys
from pathlib import Path

import pytest

from tests import launch
from tests.integrations import tiny_transformers
from tests.integrations.runner import train_all
from zerotrain.engine.backends import support

MM = Path(__file__).parent / "mm_project"
ENGINES = [(backend, zero) for backend in support.BACKENDS for zero in support.STAGES if support.is_installed(backend)]
OPTIMIZERS = ["rmsprop", "own_optimizer"]
HOOKED = ["averaged", "endless", "dropping"]
LORA = ["model.lora.r=2", "model.lora.target_modules=[q_proj,v_proj]"]
QUIET = ["--cfg-options", "train.tensorboard=False"]


@pytest.fixture(scope="session")
def by_runner(tmp_path_factory):
    """A folder of the runs of mmengine's own Runner."""
    folder = tmp_path_factory.mktemp("runner")
    loaded = {"load_from": str(folder / "by_epoch" / "epoch_2.pth"), "randomness.seed": 3}
    runs = [(name, name, {}) for name in ("by_epoch", "by_iter", *HOOKED, *OPTIMIZERS)]
    runs.append(("by_epoch", "loaded", loaded))
    lines = [[str(MM / f"{config}.py"), str(folder / name), overrides] for config, name, overrides in runs]
    launch.run(sys.executable, "-m", "tests.integrations.oracle", json.dumps(lines))
    return folder


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory, by_runner):
    folder = tmp_path_factory.mktemp("one_rank")
    common = ["--backend", "torch", "--zero", "0", *QUIET]
    jobs = {name: [MM / f"{name}.py", *common] for name in ("by_epoch", "by_iter", "old_style", *HOOKED)}
    jobs["loaded"] = [*jobs["by_epoch"], f"load_from={by_runner / 'by_epoch' / 'epoch_2.pth'}", "randomness.seed=3"]
    jobs["endless_resumed"] = [*jobs["endless"], "--resume", folder / "endless/checkpoints/step_00000008"]
    (folder / "terminal.txt").write_text(train_all(folder, 1, jobs).stdout)
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    pytest.importorskip("transformers")
    return tiny_transformers.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory, tiny, one_rank):
    folder, jobs = tmp_path_factory.mktemp("two_ranks"), {}
    for backend, zero in ENGINES:
        engine = ["--backend", backend, "--zero", zero, *QUIET]
        jobs[f"mm_{backend}_{zero}"] = [MM / "by_epoch.py", "--batch-size", 8, *engine, "checkpoint.every_epochs=None"]
        if zero == 3:
            jobs[f"old_{backend}"] = [MM / "old_style.py", "--batch-size", 4, *engine]
            jobs[f"gpt2_{backend}"] = [tiny / "gpt2.json", *engine, "engine.recompute=[blocks]"]
            jobs[f"mixtral_{backend}"] = [tiny / "mixtral.json", *engine]
            jobs[f"lora_{backend}"] = [tiny / "mixtral.json", *engine, *LORA, "checkpoint.every_steps=2"]
    for name in OPTIMIZERS:
        jobs[name] = [MM / f"{name}.py", "--batch-size", 8, "--backend", "torch", "--zero", 3, *QUIET]
    resumed = ["--resume", one_rank / "averaged/checkpoints/step_00000009", "--backend", "deepspeed", "--zero", 3]
    jobs["averaged"] = [MM / "averaged.py", "--batch-size", 8, *resumed, *QUIET, "engine.sync_bn=True"]
    jobs["resnet"] = [tiny / "resnet.json", "--backend", "torch", "--zero", 3, *QUIET]
    jobs["lora_resumed"] = [tiny / "mixtral.json", "--resume", folder / "lora_torch/checkpoints/step_00000002"]
    jobs["lora_resumed"] += ["--backend", "deepspeed", "--zero", 3, *QUIET, *LORA]
    jobs["lora_half"] = [tiny / "mixtral.json", "--backend", "deepspeed", "--zero", 3, "--precision", "bf16", *QUIET]
    jobs["lora_half"] += [*LORA, "engine.half_weights=True"]
    jobs["again"] = [one_rank / "by_epoch" / "config.json"]
    jobs["again"] += ["--batch-size", 8, "--cfg-options", "schedule.custom.batch_size=8"]
    train_all(folder, 2, jobs)
    return folder
