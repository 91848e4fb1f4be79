"""Runs zerotrain's command line, or any script, in real processes that are forked with the engines already imported.

That takes a fraction of a second, where a fresh interpreter takes up to fifteen. A test of what is imported, of a
launcher or of a GPU needs a fresh one, from launch.py. So does one that sets a variable which a library reads as it is
imported, such as HF_HUB_OFFLINE.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from tests.launch import GPUS, REPO, environment
from zerotrain.cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
_ENGINES = (
    [] if GPUS else ["zerotrain.engine.backends.deepspeed.adapters", "zerotrain.engine.backends.colossalai.adapters"]
)
_COMMON = ["training.run.start", "engine.backends.torch.adapters", "config.read.reader", "cli.train", "memory.budget"]
_COMMON += ["config.validators", "training.run.eval_and_predict"]
_CONTEXT.set_forkserver_preload(
    [
        __name__,
        *(f"zerotrain.{name}" for name in _COMMON),
        "torch.utils.tensorboard",
        "torch._inductor.config",
        *_ENGINES,
    ]
)


def _run_zerotrain(words):
    sys.argv = ["zerotrain", *words]
    sys.exit(main())


def _run_python(words):
    if words[0] == "-m":
        sys.argv = words[1:]
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        sys.path.insert(0, str(Path(words[0]).resolve().parent))
        runpy.run_path(words[0], run_name="__main__")


def _child(program, words, cwd, variables, output, prepare):
    # Each full collection would otherwise walk the million objects of the imports.
    gc.freeze()
    os.setpgid(0, 0)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    for descriptor, name in [(1, "out"), (2, "err")]:
        os.dup2(os.open(Path(output) / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if prepare:
        prepare()
    program(words)


class Command:
    """`zerotrain WORDS`, started in a process group of its own. `prepare` runs in that process first."""

    def __init__(self, *words, cwd, env=None, prepare=None, program=_run_zerotrain):
        self.words = [str(word) for word in words]
        self._output = tempfile.TemporaryDirectory()
        arguments = (program, self.words, cwd, environment(**env or {}), self._output.name, prepare)
        self.process = _CONTEXT.Process(target=_child, args=arguments)
        self.process.start()

    def signal(self, number, whole_group=False):
        (os.killpg if whole_group else os.kill)(self.process.pid, number)

    def wait(self, timeout=400):
        self.process.join(timeout)
        if self.process.is_alive():
            self.signal(signal.SIGKILL, whole_group=True)
            raise TimeoutError(f"This hangs: {' '.join(self.words)}")
        with self._output as folder:
            out, err = ((Path(folder) / name).read_text() for name in ("out", "err"))
        return subprocess.CompletedProcess(self.words, self.process.exitcode, out, err)


def quick(*words, ok=True, timeout=400, **settings):
    """Run a command to its end. It must succeed, or with `ok=False` fail."""
    done = Command(*words, **settings).wait(timeout)
    assert (done.returncode == 0) == ok, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def quick_python(*words, cwd=REPO, timeout=600, **settings):
    """As `quick`, for `python SCRIPT ARGS` or `python -m MODULE ARGS`."""
    return quick(*words, cwd=cwd, timeout=timeout, program=_run_python, **settings)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
