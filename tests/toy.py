"""A user's small project, for tests of the loop and the command line."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, width=9, noisy=False, fault=None):
        super().__init__()
        self.fault = fault
        self.first = nn.Linear(5, width, bias=not noisy)
        self.noise = nn.Sequential(nn.BatchNorm1d(width), nn.Dropout(0.2)) if noisy else nn.Identity()
        self.noise = NoTF32() if fault == "tf32" else self.noise
        self.middle, self.again = nn.Linear(width, width), nn.Linear(width, width)
        self.again.weight = self.middle.weight
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.spare = nn.Linear(2, 2)
        self.head = nn.Linear(width, 1)

    def predict(self, batch):
        x = self.noise(self.first(batch["x"])).tanh()
        return self.head(self.frozen(self.again(self.middle(x).tanh())))[:, 0]

    def forward(self, batch):
        error = self.predict(batch) - batch["y"]
        hit = bool((batch["index"] == 21).any())
        if self.fault == "raise" and hit:
            raise ValueError("sample 21 is cursed")
        if self.fault == "stall" and hit:
            time.sleep(600)
        extra = torch.tensor(torch.nan if self.fault == "always_nan" or (self.fault == "nan" and hit) else 0.0)
        return {
            "loss_fit": error.square().mean(),
            "loss_extra": extra.requires_grad_(),
            "mean_index": batch["index"].float().mean(),
        }


class NoTF32(nn.Module):
    def forward(self, x):
        if torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32:
            raise ValueError("TF32 is on")
        return x


class Points(torch.utils.data.Dataset):
    """With `log`, each read is noted there, with whether it was jittered."""

    augmentations = ("jitter",)
    augmentations_off = frozenset()

    def __init__(self, count=30, root=None, log=None):
        generator = torch.Generator().manual_seed(0)
        self.x, self.log = torch.randn(count, 5, generator=generator), log

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        jittered = "jitter" not in self.augmentations_off
        if self.log:
            with Path(self.log).open("a") as file:
                file.write(f"{i} {int(jittered)}\n")
        jitter = 0.02 * (torch.randn(5) + random.random() + np.random.rand()) * jittered
        return {"x": self.x[i] + jitter, "y": self.x[i].sum().sin(), "index": i}


class MeanError:
    def process(self, predictions, batch):
        return (predictions - batch["y"]).abs().tolist()

    def compute(self, records):
        return {"error": sum(records) / len(records), "samples": len(records)}


class Scripted(MeanError):
    """Gives the listed scores in turn."""

    def __init__(self, scores):
        self.scores = list(scores)

    def compute(self, records):
        return {"score": self.scores.pop(0)}


class Counter:
    """A hook with state, which it writes out at the end."""

    def __init__(self):
        self.state = {"steps": 0, "losses": torch.zeros(0)}

    def after_step(self, run, result):
        losses = torch.cat([self.state["losses"], torch.tensor([result.loss])])
        self.state = {"steps": self.state["steps"] + 1, "losses": losses}

    def after_train(self, run):
        if run.rank == 0:
            (run.work_dir / "counted.txt").write_text(f"{self.state['steps']} {len(self.state['losses'])}")

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Act:
    """At step `at`, the last rank stops the run or signals itself. With `once`, a file there disarms it."""

    def __init__(self, at, action, once=None):
        self.at, self.action, self.once = at, action, once and Path(once)

    def after_step(self, run, result):
        if run.step != self.at or run.rank != torch.distributed.get_world_size() - 1:
            return
        if self.once:
            if self.once.exists():
                return
            self.once.touch()
        if self.action == "stop":
            run.stop()
        else:
            os.kill(os.getpid(), signal.Signals[self.action])
