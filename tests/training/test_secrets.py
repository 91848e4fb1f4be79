"""A secret reaches the user's code on every rank, and none of zerotrain's files or messages."""

import json
import socket

from tests.project import files_with, one_message

DATA = """
import logging, os, subprocess, sys, warnings
from tests.toy import Points

def Data(token, source, eos_token, fails=False):
    assert (token[:7], source.count("PLANTED")) == ("PLANTED", 1)
    if fails:
        raise ConnectionError(f"{token} may not read {source}")
    logging.getLogger("library").error("sending %r", token)
    print("from Python", source, file=sys.stderr)
    subprocess.run(["echo", "from a child", token])
    warnings.warn(f"a warning with {token}")
    return Points()

class Late:
    def after_step(self, run, result):
        os.write(2, b"native PLANTED-address\\n")
"""
SOURCE = "https://me:PLANTED-address@data.example/a"


def configure(project, **changes):
    (project.folder / "mine.py").write_text(DATA)
    spec = dict(type="mine:Data", source=SOURCE, eos_token="end")
    project.configure({"data.train": spec, "hooks": [dict(type="mine:Late")], "optimizer.lr": "{{$LR:}}"} | changes)


def assert_kept(project, *commands):
    assert {path.name for path in files_with(project.folder, "PLANTED-")} <= {"mine.py", "toy.json"}
    assert not files_with(project.run, "PLANTED-")
    for done in commands:
        assert "PLANTED-" not in done.stdout + done.stderr


def test_a_run_keeps_its_secrets_and_a_resume_asks_for_them(project):
    configure(project, **{"train.tensorboard": True})
    settings = dict(env=dict(LR="0.01", PYTHONDONTWRITEBYTECODE="1"))
    first = project.train("--nproc", 2, "--cfg-options", "data.train.token=PLANTED-first", **settings)
    spec = json.loads((project.run / "config.json").read_text())["data"]["train"]
    assert spec == dict(
        type="mine:Data", source="https://me:{{secret}}@data.example/a", eos_token="end", token="{{secret}}"
    )
    log = (project.run / "logs" / "rank1.log").read_text()
    assert all(words in log for words in ("sending '{{secret}}'", "from Python", "from a child *", "native *"))

    stored = project.zerotrain("train", "run/config.json", "--work-dir", "run", "--resume", ok=False, **settings)
    one_message(stored, "--cfg-options data.train.source=... data.train.token=...")
    forgotten = project.train("--resume", "--steps", 5, ok=False, **settings)
    one_message(forgotten, "--cfg-options data.train.token=...")

    renewed = ["--resume", "--cfg-options", "data.train.token=PLANTED-second"]
    same = project.train("--steps", 5, *renewed, **settings)
    assert "warning: The config differs" not in same.stdout
    settings["env"]["LR"] = "0.02"
    changed = project.train("--steps", 6, *renewed, **settings)
    assert "warning: The config differs" in changed.stdout
    assert "optimizer.lr: {{$LR:}} has another value than before" in changed.stdout
    assert [record["lr"] for record in project.records()[-2:]] == [0.01, 0.02]
    assert_kept(project, first, stored, forgotten, same, changed)


STATEFUL = """
import collections, torch
from tests.toy import Points

class Stream(torch.utils.data.IterableDataset):
    def __init__(self, source):
        self.source = source
        self.place = 0

    def __iter__(self):
        while True:
            self.place += 1
            yield Points()[self.place % 8]

    def state_dict(self):
        return dict(shard=f"{self.source}/0.tar", place=self.place)

    def load_state_dict(self, state):
        assert state["shard"] == f"{self.source}/0.tar"
        self.place = state["place"]

class Poster:
    def __init__(self, login):
        self.login = login
        self.posts = collections.OrderedDict({(login, 1): torch.zeros(())})

    def after_step(self, run, result):
        self.posts[self.login, 1] += 1
        assert type(self.posts) is collections.OrderedDict and self.posts[self.login, 1] == run.step

    def state_dict(self):
        return self.posts

    def load_state_dict(self, state):
        self.posts = state
"""


def test_the_state_of_hooks_and_streams_gets_the_renewed_secret(project):
    (project.folder / "mine.py").write_text(STATEFUL)
    hook = dict(type="mine:Poster", login="{{$CHAT_TOKEN:}}")
    project.configure({"data.train": dict(type="mine:Stream"), "hooks": [hook]})
    commands = []
    for steps, secret in ((4, "PLANTED-old"), (6, "PLANTED-new")):
        words = ["--resume", "--steps", steps, "--cfg-options", f"data.train.source=s3://me:{secret}@data.example/a"]
        commands.append(project.train(*words, env=dict(CHAT_TOKEN=f"{secret}-chat")))
    assert project.info()["resumed_from_step"] == 4
    assert_kept(project, *commands)


def test_no_failure_shows_a_secret(project):
    configure(project, **{"data.train.token": "PLANTED-first", "data.train.fails": True})
    settings = dict(env=dict(LR="0.01", PYTHONDONTWRITEBYTECODE="1"), ok=False)
    commands = [
        project.train("--nproc", 2, **settings),
        project.zerotrain("doctor", "toy.json", "--no-ranks", "--backend", "torch", "--json", **settings),
        project.zerotrain("verify", "toy.json", "--backend", "torch", "--zero", 0, "--nproc", 1, **settings),
        project.zerotrain("bench", "toy.json", "--backend", "torch", "--zero", 0, "--out", "bench", **settings),
        project.zerotrain("plan", "toy.json", **settings),
    ]
    for done in commands:
        assert "{{secret}} may not read" in done.stdout + done.stderr, done
    unknown = project.train("--token", "PLANTED-flag", **settings)
    one_message(unknown, "--token {{secret}}")
    assert_kept(project, *commands, unknown)


def test_the_password_of_a_tracker_that_is_down_is_not_shown(project):
    project.configure({"writers": [dict(type="mlflow")]})
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://me:PLANTED-address@127.0.0.1:{closed.getsockname()[1]}"
        quiet = dict(MLFLOW_HTTP_REQUEST_MAX_RETRIES="0", MLFLOW_DISABLE_TELEMETRY="true")
        done = project.train(env=quiet | dict(MLFLOW_TRACKING_URI=address))
    assert "http://me:{{secret}}@127.0.0.1" in done.stdout
    assert_kept(project, done)
