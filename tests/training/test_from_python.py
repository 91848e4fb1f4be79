"""`zerotrain.train` inside a user's own program."""

import sys

import pytest

from tests import launch

PROGRAM = """
import logging, os, random, signal, sys, threading, warnings
import torch, zerotrain
from tests import toy

class Talker:
    def after_step(self, run, result):
        logging.warning("my own line")
        os.write(2, b"native chatter\\n")
        if run.step == 3 and run.work_dir.name == "broken":
            raise ConnectionError("the dashboard is down")

def surroundings():
    return dict(
        variables=dict(os.environ),
        paths=list(sys.path),
        streams=(sys.stdout, sys.stderr, os.fstat(1).st_ino, os.fstat(2).st_ino),
        handlers=[signal.getsignal(number) for number in range(1, signal.NSIG)],
        arithmetic=(torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32, torch.get_num_threads()),
        random=(random.getstate(), torch.get_rng_state().tolist()),
        threads=[type(thread) for thread in threading.enumerate() if "zerotrain" in type(thread).__module__],
    )

def train(folder, **engine):
    config = dict(model=dict(type="tests.toy:Net"), data=dict(train=toy.Points(), batch_size=6), hooks=[Talker()])
    return zerotrain.train(config | dict(engine=engine, train=dict(steps=4, tensorboard=False)), work_dir=folder)

logging.basicConfig()
before = surroundings()
assert train("first", backend="deepspeed", tf32=True).finished
try:
    train("broken", backend="deepspeed")
except ConnectionError as error:
    print("caught:", error, *error.__notes__)
after = surroundings()
assert before == after, [key for key in before if before[key] != after[key]]
print("the end", file=sys.stderr)
"""


def test_it_logs_as_the_command_does_and_leaves_the_program_as_it_was(project):
    (project.folder / "program.py").write_text(PROGRAM)
    done = launch.run(sys.executable, "program.py", cwd=project.folder)
    log = (project.folder / "first" / "logs" / "rank0.log").read_text()
    assert "step 4/4" in log and "step 4/4" in done.stdout and "broken" not in log
    assert log.count("native chatter") == 4 and "native chatter" not in done.stderr
    assert done.stderr.count("my own line") == 7 and done.stderr.endswith("the end\n")
    assert "caught: the dashboard is down" in done.stdout and "step_00000003 stands" in done.stdout
    assert project.saved("broken") == [3]


ON_TWO_RANKS = """
import os, time
import zerotrain
from tests import toy

def net():
    if os.environ["RANK"] == "1":
        raise OSError("no weights on this host")
    return toy.Net()

def train(**model):
    data = dict(train=toy.Points(), batch_size=6)
    zerotrain.train(dict(model=model, data=data, train=dict(steps=2, tensorboard=False)), work_dir="run")

try:
    train(type="tests.toy:Net", widht=3)
except zerotrain.InputError:
    print("all can catch it", flush=True)
try:
    train(type="__main__:net")
except OSError:
    time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.ci
def test_a_rank_that_raises_alone_does_not_leave_the_others_waiting(project):
    (project.folder / "program.py").write_text(ON_TWO_RANKS)
    launcher = ["torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", launch.free_port()]
    done = launch.run(*launcher, "program.py", cwd=project.folder, ok=False, timeout=200)
    assert done.stdout.count("all can catch it") == 2
    assert done.stderr.count("error: rank 1 failed") == 1 and "OSError: no weights on this host" in done.stderr
