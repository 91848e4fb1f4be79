"""Drives the toy project through the command line."""

import hashlib
import json

import torch
from safetensors.torch import load_file

from tests.launch import records
from tests.quick import Command, quick
from zerotrain.config.read.resolving import override


def toy(name, **arguments):
    return dict(type=f"tests.toy:{name}", **arguments)


BASE = dict(
    model=toy("Net"),
    data=dict(train=toy("Points"), batch_size=6),
    optimizer=dict(lr=0.01),
    engine=dict(backend="torch", zero=0, units=["*"], bucket_size=200),
    train=dict(steps=4, clip_norm=1.0, tensorboard=False),
)


class Project:
    def __init__(self, folder):
        self.folder, self.run = folder, folder / "run"
        self.configure()

    def configure(self, changes=()):
        """Write the config: the base with these dotted keys changed."""
        (self.folder / "toy.json").write_text(json.dumps(override(BASE, dict(changes))))

    def zerotrain(self, *words, **settings):
        return quick(*words, cwd=self.folder, **settings)

    def train(self, *flags, into="run", **settings):
        return self.zerotrain("train", "toy.json", "--work-dir", into, *flags, **settings)

    def start(self, *flags, into="run", **settings):
        return Command("train", "toy.json", "--work-dir", into, *flags, cwd=self.folder, **settings)

    def weights(self, run="run"):
        return load_file(self.folder / run / "model.safetensors")

    def records(self, run="run", split="train"):
        return records(self.folder / run, split)

    def info(self, run="run"):
        return json.loads((self.folder / run / "run.json").read_text())

    def saved(self, run="run"):
        return sorted(int(path.name[5:]) for path in (self.folder / run / "checkpoints").glob("step_" + "?" * 8))

    def checkpoint(self, step):
        return self.run / "checkpoints" / f"step_{step:08d}"

    def fingerprint(self):
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in self.run.rglob("*") if path.is_file()}


def assert_same_weights(ours, theirs, tolerance=0.0):
    torch.testing.assert_close(ours, dict(theirs), atol=tolerance, rtol=0)


def one_message(done, *words):
    """The command failed with a single error, no traceback, and all of `words` in it."""
    assert done.returncode != 0
    assert "Traceback" not in done.stderr and done.stderr.count("error") >= 1, done.stderr
    assert len([line for line in done.stderr.splitlines() if line.startswith("error")]) == 1, done.stderr
    for word in words:
        assert word in done.stderr, done.stderr


def files_with(folder, word):
    return [path for path in folder.rglob("*") if path.is_file() and word.encode() in path.read_bytes()]
