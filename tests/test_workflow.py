"""With a wheel that is installed outside the checkout: from others' weights to results."""

import json
import subprocess
import sys
import sysconfig

import pytest
import torch
from safetensors.torch import load_file

from tests.launch import REPO, records, run
from tests.weights.saving import by_lightning
from zerotrain.recipes.gpt import GPT

VARIABLES = {"PYTHONPATH": "", "MLFLOW_DISABLE_TELEMETRY": "true"}
SIZES = dict(layers=1, width=32, heads=2, context=16)
PROJECT = """
import os, signal
from pathlib import Path
import torch

class Corpus:
    def __init__(self, root):
        self.path, self.offset = Path(root), 0

    def __iter__(self):
        with self.path.open("rb") as file:
            file.seek(self.offset)
            while len(window := file.read(17)) == 17:
                self.offset += 17
                yield torch.tensor(list(window))
        self.offset = 0

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]

class Preempted:
    def after_step(self, run, result):
        if run.step == 25:
            os.kill(os.getpid(), signal.SIGTERM)
"""
CONFIG = dict(
    model=dict(type="gpt", new_tokens=12, **SIZES),
    data=dict(
        train=dict(type="project:Corpus", root="corpus.txt"),
        val=dict(type="text", root="corpus.txt", length=16, split="val"),
        batch_size=8,
    ),
    optimizer=dict(lr=0.01),
    ema=dict(decay=0.8),
    train=dict(steps=60),
    evaluation=dict(metric=dict(type="perplexity"), every_steps=20),
    checkpoint=dict(best=dict(key="ema/loss", mode="min")),
    hooks=[dict(type="project:Preempted")],
    writers=[dict(type="mlflow", tracking_uri="sqlite:///tracked.db")],
)


def first_model():
    torch.manual_seed(5)
    return GPT(**SIZES)


def plain_averages(text):
    """The moving average after each step of the loop that a user would write."""
    model = first_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    average = first_model().state_dict()
    averages = {}
    windows = torch.tensor(list(text[: len(text) // 17 * 17])).view(-1, 17).repeat(9, 1)
    for step, batch in enumerate(windows.split(8)[:60], start=1):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
        average = {name: 0.8 * average[name] + 0.2 * w for name, w in model.state_dict().items()}
        averages[step] = average
    return averages


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder, REPO], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def packages(wheel, tmp_path):
    """The site-packages of the new environment `tmp_path / "env"`, which has only zerotrain."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python"]
    run(*pip, "install", "--no-deps", "--no-index", "--ignore-installed", wheel, cwd=tmp_path, env=VARIABLES)
    return next(tmp_path.glob("env/lib/*/site-packages"))


@pytest.mark.slow
@pytest.mark.ci
def test_the_whole_workflow(packages, tmp_path, monkeypatch):
    # The dependencies are borrowed, which leaves out the checkout: a folder's own .pth files are not read.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def installed(program, *words):
        return run(tmp_path / "env/bin" / program, *words, cwd=tmp_path, env=VARIABLES).stdout

    assert installed("python", "-c", "import zerotrain; print(zerotrain.__file__)").startswith(str(tmp_path / "env"))

    by_lightning(tmp_path, first_model)
    text = b"the quick brown fox jumps. " * 80
    (tmp_path / "corpus.txt").write_bytes(text)
    (tmp_path / "project.py").write_text(PROJECT)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "prompts").mkdir()
    for name, prompt in {"one": "the quick br", "two": "fox jum"}.items():
        (tmp_path / "prompts" / f"{name}.txt").write_text(prompt)

    train = ["train", "config.json", "--work-dir", "run", "--finetune", "lightning.ckpt", "--resume"]
    said = installed("zerotrain", *train, "--backend", "deepspeed", "--zero", 2, "--nproc", 2)
    assert 'Dropped the prefix "model."' in said and "SIGTERM: stopped at step 25" in said
    said = installed("zerotrain", *train, "--backend", "torch", "--zero", 3, "--nproc", 2)
    assert "resumed from step 25" in said and "read again" not in said and "warning" not in said
    installed("zerotrain", "export", "run", "best.safetensors", "--best", "--ema")
    installed("zerotrain", "predict", "config.json", "best.safetensors", "prompts", "--out", "texts", "--nproc", 2)

    best = min(records(tmp_path / "run", "val"), key=lambda record: record["ema/loss"])["step"]
    exported = load_file(tmp_path / "best.safetensors")
    expected = plain_averages(text)[best]
    # Adam makes steps of rounding errors where the gradient is zero, as it is for the keys' bias.
    del exported["blocks.0.attention.qkv.bias"], expected["blocks.0.attention.qkv.bias"]
    torch.testing.assert_close(exported, expected, atol=2e-3, rtol=0)
    texts = [(tmp_path / "texts" / f"{name}.continued.txt").read_text() for name in ("one", "two")]
    assert texts == ["the quick brown fox jump", "fox jumps. the quic"]

    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    client = pytest.importorskip("mlflow").MlflowClient(f"sqlite:///{tmp_path}/tracked.db")
    (tracked,) = client.search_runs([client.get_experiment_by_name("zerotrain").experiment_id])
    steps = [metric.step for metric in client.get_metric_history(tracked.info.run_id, "train/loss")]
    assert sorted(steps) == list(range(1, 61)) and tracked.info.status == "FINISHED"
