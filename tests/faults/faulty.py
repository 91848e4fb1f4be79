"""A small project in which any part can be made to fail. The variable FAULT says where, when and how."""

import ctypes
import errno
import json
import os
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import torch

from tests import toy

UNREADABLE, POISONED = 11, 21
_calls = Counter()
# Apart from those, since workers start anew when a variable that their data set reads has changed.
_reads = Counter()


def fault(point, action, nth=1, rank=0):
    """The variables that make `rank` do `action` when it passes `point` for the `nth` time."""
    return {"FAULT": json.dumps(dict(point=point, action=action, nth=nth, rank=rank))}


def config(**engine):
    """It also has a NaN that is skipped, and a buffer that differs by rank and feeds the loss."""

    def part(name, **arguments):
        return dict(type=f"{__name__}:{name}", **arguments)

    return {
        "model": part("Net"),
        "data": dict(train=part("Points", point="sample"), val=part("Points", point="val", count=7), batch_size=6),
        "evaluation": dict(metric=part("Metric"), every_steps=3, batch_size=2),
        "hooks": [part("Diary")],
        "train.steps": 12,
        "train.accept": ["split_state"],
        "train.on_nonfinite": "skip",
        "schedule.type": "cosine",
        **{f"engine.{key}": value for key, value in engine.items()},
    }


def trip(point):
    _count(point, _calls)


def _count(point, calls):
    plan = json.loads(os.environ.get("FAULT", "{}"))
    calls[point] += 1
    if plan == dict(point=point, action=plan.get("action"), nth=calls[point], rank=int(os.environ.get("RANK", 0))):
        Path("tripped").touch()
        _act(plan["action"], point, calls)


def _act(action, point, calls):
    if action == "raise":
        raise ValueError(f"planted in {point}")
    if action in ("hang", "SIGTERM and hang", "SIGUSR1 and hang"):
        if action != "hang":
            # To a worker's rank, or to this rank.
            rank = os.getppid() if torch.utils.data.get_worker_info() else os.getpid()
            os.kill(rank, signal.Signals[action.split()[0]])
        time.sleep(600)
    elif action == "freeze":
        ctypes.PyDLL(None).sleep(600)
    elif action == "kill the command":
        os.kill(os.getpgid(0), signal.SIGKILL)
        time.sleep(600)
    elif action == "kill all soon":
        threading.Timer(calls[point] % 7 / 200, os.killpg, (0, signal.SIGKILL)).start()
    elif action == "kill the workers":
        for worker in psutil.Process().children():
            worker.kill()
    elif action == "move":
        Path("run").rename("moved")
    elif action == "fill":
        calls["full"] = 1
    else:
        os.kill(os.getpid(), signal.Signals[action])


def _on_file_operation(event, arguments):
    writes = event == "open" and isinstance(arguments[2], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if (writes or event in ("os.rename", "os.remove", "os.rmdir")) and "/run/" in str(arguments[0]):
        trip("file")
        if writes and _calls["full"]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class Net(toy.Net):
    def __init__(self):
        super().__init__(noisy=True)
        self.register_buffer("centre", torch.zeros(5))
        sys.addaudithook(_on_file_operation)
        trip("build")

    def predict(self, batch):
        trip("forward" if self.training else "predict")
        x = batch["x"]
        if self.training:
            x = x * (torch.nan if POISONED in batch["index"] else 1.0)
            self.centre = self.centre.lerp(x.mean(0), 0.1)
        return super().predict({"x": x - self.centre})


class Points(toy.Points):
    def __init__(self, point, count=30, unreadable=False):
        super().__init__(count)
        self.point, self.unreadable = point, unreadable

    def __getitem__(self, i):
        _count(self.point, _reads)
        if self.unreadable and i == UNREADABLE:
            raise OSError("image file is truncated")
        return super().__getitem__(i)


class Metric(toy.MeanError):
    def process(self, predictions, batch):
        trip("process")
        return super().process(predictions, batch)

    def compute(self, records):
        trip("compute")
        return super().compute(records)


class Diary:
    """A hook whose state shows each step and evaluation that it saw. It notes the last completed step in a file."""

    def __init__(self):
        self.state = {"losses": np.zeros(0), "evaluated": []}

    def before_train(self, run):
        self._note(run)

    def after_step(self, run, result):
        self.state["losses"] = np.append(self.state["losses"], result.loss)
        self._note(run)
        trip("after_step")

    def after_evaluation(self, run, scores):
        self.state["evaluated"].append(run.step)
        trip("after_evaluation")

    def after_train(self, run):
        if run.rank == 0:
            diary = self.state | {"losses": np.nan_to_num(self.state["losses"]).tolist()}
            (run.work_dir / "diary.json").write_text(json.dumps(diary))
        trip("after_train")

    def state_dict(self):
        trip("state_dict")
        return self.state

    def load_state_dict(self, state):
        self.state = state

    def _note(self, run):
        if run.rank == 0:
            Path("completed").write_text(str(run.step))
