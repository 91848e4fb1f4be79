"""Has an earlier release store a run here, and notes what that release itself goes on to make of it.

python tests/checkpoint/earlier_runs/store.py COMMIT
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SCHEDULE = dict(
    type="zerotrain.adapters.mmengine.schedule:MMEngineSchedule",
    config=[dict(type="StepLR", by_epoch=False, step_size=3, gamma=0.5)],
    by_epoch=False,
    imports=dict(imports=["mmengine.optim"]),
)
# Today, each of `amsgrad`, `warmup`, `options` and the schedule's type is refused or means something else.
CONFIG = dict(
    model=dict(type="tiny:Net"),
    data=dict(train=dict(type="tiny:rows", count=48), val=dict(type="tiny:rows", count=16), batch_size=8),
    optimizer=dict(lr=0.05, betas=[0.9, 0.5], amsgrad="auto"),
    schedule=dict(type="custom", warmup=0.5, custom=SCHEDULE),
    engine=dict(backend="torch", zero=1, options=dict(torch=dict(static_graph=False))),
    train=dict(steps=2, tensorboard=False),
)
# From a dict, since a config file's own folder would be stored.
TRAIN = f"import zerotrain; zerotrain.train({CONFIG!r}, work_dir='run')"
# These name the machine.
LEFT_OUT = ("logs", "starts")


def store(commit: str, scratch: Path) -> None:
    release = scratch / "release"
    release.mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=HERE.parents[2], capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", release], input=archive.stdout, check=True)
    shutil.copy(HERE / "tiny.py", scratch)
    (scratch / "first.py").write_text(TRAIN)
    variables = os.environ | {"PYTHONPATH": str(release), "GLOO_SOCKET_IFNAME": "lo"}

    def module(*words: str) -> str:
        command = [sys.executable, "-m", *words]
        return subprocess.run(command, cwd=scratch, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout

    target = HERE / commit
    shutil.rmtree(target, ignore_errors=True)
    module("torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29741", "first.py")
    shutil.copytree(scratch / "run", target / "run", ignore=shutil.ignore_patterns(*LEFT_OUT))

    scores = json.loads(module("zerotrain", "eval", "run/config.json", "run", "--json"))
    del scores["inference_seconds_per_sample"]
    (target / "scores.json").write_text(json.dumps(scores) + "\n")
    module("zerotrain", "export", "run", "exported.safetensors")
    shutil.copy(scratch / "exported.safetensors", target)
    module("zerotrain", "train", "run/config.json", "--work-dir", "run", "--resume", "--steps", "6", "--nproc", "2")
    shutil.copy(scratch / "run" / "model.safetensors", target / "resumed.safetensors")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        store(sys.argv[1], Path(folder))
