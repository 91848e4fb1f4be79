import json
import signal
import sys

import pytest

from tests import launch
from tests.project import one_message, toy


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--cfg-options", "train.step=3"], ["train.step", "Did you mean steps?"]),
        (["--cfg-options", "optimizer.lr=high"], ["optimizer.lr must be a number"]),
        (["--cfg-options", "model.widht=3"], ["model.widht", "Did you mean width?"]),
        (["--cfg-options", "engine.recompute=[midle]"], ["engine.recompute", "Did you mean middle?"]),
        (["--cfg-options", "engine.accumulate=4"], ["engine.accumulate=4"]),
        (["--cfg-options", "data.train.count=0"], ["data.train has no samples"]),
        (["--cfg-options", "engine.options.torch.bucket=1"], ["engine.options.torch", "'bucket'"]),
        (["--backend", "deepspeed", "--cfg-options", "engine.options.deepspeed.gradient_clipping=1"], ["may not set"]),
        (["--batch-size", 7], ["data.batch_size=7", "2 ranks"]),
        (["--data-root", "absent"], ["absent does not exist"]),
        (["--cfg-options", "optimizer.type=torch.optim:LBFGS"], ["LBFGS needs a closure", "another optimizer"]),
        (["--cfg-options", "optimizer.type=torch.optim:Nadam"], ["optimizer.type", "Did you mean NAdam?"]),
        (["--cfg-options", "optimizer.type=torch.optim:NAdam", "optimizer.beta=0.9"], ["Did you mean betas?"]),
        (["--offload", "all"], ["cannot offload"]),
        (["--zero", 4], ["--zero"]),
        (["--stesp", 4], ["--stesp"]),
    ],
    ids=lambda value: str(value[-1]),
)
def test_bad_input_stops_two_ranks_with_one_message(project, flags, words):
    one_message(project.train("--nproc", 2, *flags, ok=False), *words)
    assert not (project.run / "metrics.jsonl").exists()


def test_a_missing_or_broken_config_is_named(project):
    one_message(project.zerotrain("train", "3dssd/kiti", ok=False), "Did you mean 3dssd/kitti?")
    (project.folder / "broken.py").write_text("model = dict(")
    one_message(project.zerotrain("train", "broken.py", ok=False), "broken.py", "SyntaxError")


def test_an_exception_on_one_rank_ends_all_and_is_shown_once(project):
    project.configure({"model.fault": "raise", "data.shuffle": False, "engine.zero": 3})
    done = project.train("--nproc", 3, ok=False)
    assert done.stderr.count("ValueError: sample 21 is cursed") == 1 and "rank 1 failed" in done.stderr
    assert "lost contact" not in done.stderr


def test_a_killed_rank_is_named(project):
    project.configure({"hooks": [toy("Act", at=2, action="SIGKILL")]})
    done = project.train("--nproc", 2, ok=False)
    assert "rank 1 was ended by SIGKILL" in done.stderr and done.returncode == 128 + signal.SIGKILL


def test_a_silent_peer_is_an_error_after_the_timeout(project):
    project.configure({"model.fault": "stall", "data.shuffle": False, "engine.timeout": 5})
    done = project.train("--nproc", 2, ok=False)
    one_message(done, "engine.timeout", "rank 1 is stuck while computing step 4", "time.sleep(600)", "rank 0 waits")


def test_help_imports_nothing_heavy():
    done = launch.run(sys.executable, "-X", "importtime", "launch/train.py", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--cfg-options" in done.stdout and "zerotrain.cli" in imported
    assert not {"torch", "numpy", "mmengine"} & imported


def test_what_a_config_prints_stays_out_of_the_json(project):
    (project.folder / "talking.py").write_text("_base_ = 'toy.json'\nprint('reading the config')\n")
    done = project.zerotrain("verify", "talking.py", "--backend", "torch", "--zero", 0, "--nproc", 1, "--json")
    assert json.loads(done.stdout)["passed"]
    assert "reading the config" in done.stderr
