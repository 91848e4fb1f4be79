"""A run replaces and deletes only its own files, and holds its folder."""

import fcntl
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.project import assert_same_weights, one_message, toy
from tests.quick import wait_for
from zerotrain.errors import InputError
from zerotrain.protocols import RunStart
from zerotrain.training.run_folder.folder import RunFolder
from zerotrain.training.run_folder.lock import RunLock
from zerotrain.training.writers.files import JsonLines
from zerotrain.training.writers.meters import make_record

TAKEN = [
    *("config.json", "run.json", "metrics.jsonl", "model.safetensors", "model_ema.safetensors"),
    *("model.masks.safetensors", "model_ema.masks.safetensors", "logs/rank0.log", "starts/step_00000000/command.txt"),
    *("tensorboard/events.out.tfevents.1", "pictures/step_00000004/a.png"),
]
CHECKPOINTS = [
    *("checkpoints/step_00000001/model.pt", "checkpoints/step_00000900/manifest.json"),
    *("checkpoints/step_00000002/model.pt", "checkpoints/step_00000003.partial/model.pt"),
]
BYSTANDERS = [
    *("slurm-123.out", "train.log", "notes/a.txt", "logs/slurm.err", "checkpoints/epoch_1.pth", "pictures/cat.png"),
    *("checkpoints/old.partial/x", "config.json.partial", "model.safetensors.partial"),
]


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def planted_in(folder):
    """Where each planted file is now."""
    found = {path: content for path, content in contents(folder).items() if content and content.startswith(b"my ")}
    return {content[3:].decode(): path.relative_to(folder).as_posix() for path, content in found.items()}


@pytest.mark.parametrize("name", [*TAKEN, *CHECKPOINTS, "logs", "checkpoints"])
@pytest.mark.parametrize("resuming", [False, True])
def test_a_folder_with_anothers_file_is_refused_as_it_is(tmp_path, name, resuming):
    plant(tmp_path, [name])
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"{name.partition('/')[0]}.*--overwrite"):
        RunFolder(tmp_path, may_hold_a_run=resuming)
    assert contents(tmp_path) == before


def test_overwrite_replaces_only_what_is_in_the_way_and_no_checkpoint(project):
    project.configure({"checkpoint": dict(every_steps=1, keep=1)})
    plant(project.run, [*TAKEN, *CHECKPOINTS, *BYSTANDERS])
    before = contents(project.run)
    one_message(project.train("--nproc", 2, ok=False), "config.json", "--overwrite")
    assert contents(project.run) == before
    project.train("--nproc", 2, "--overwrite")
    project.train("--resume", "--steps", 5)
    places = planted_in(project.run)
    assert all(places[name] == name for name in [*BYSTANDERS, "checkpoints/step_00000900/manifest.json"])
    assert places.keys() >= set(CHECKPOINTS) and "config.json" not in places
    assert [record["step"] for record in project.records()] == [1, 2, 3, 4, 5]
    before = contents(project.run)
    one_message(project.train("--overwrite", ok=False), "already holds a run")
    one_message(project.train("--overwrite", into=project.checkpoint(5) / "in", ok=False), "is a checkpoint")
    assert contents(project.run) == before


def test_bystanders_need_no_flag_and_the_default_folder_passes_over_anothers(project):
    plant(project.folder / "runs" / "toy", ["config.json"])
    plant(project.folder / "runs" / "toy-2", BYSTANDERS)
    project.zerotrain("train", "toy.json", "--resume")
    assert planted_in(project.folder / "runs" / "toy") == {"config.json": "config.json"}
    assert planted_in(project.folder / "runs" / "toy-2") == {name: name for name in BYSTANDERS}
    assert project.info("runs/toy-2")["finished"]


def test_the_inputs_are_never_replaced(project):
    project.train(into="first")
    project.run.mkdir()
    shutil.copy(project.folder / "first" / "config.json", project.run)
    (project.folder / "linked").mkdir()
    (project.folder / "linked" / "model.safetensors").symlink_to("../first/model.safetensors")
    before = contents(project.folder)
    for words in (
        ["run/config.json", "--work-dir", "run"],
        ["toy.json", "--work-dir", "linked", "--finetune", "first/model.safetensors"],
        ["toy.json", "--work-dir", "run", "--cfg-options", "data.train.log=run/config.json"],
    ):
        one_message(project.zerotrain("train", *words, "--overwrite", ok=False), "inputs")
    assert contents(project.folder) == before
    project.zerotrain("train", "first/config.json", "--work-dir", "first", "--resume", "--steps", 5)
    assert not list((project.folder / "first").glob("*.aside*"))


def test_what_the_user_puts_into_a_run_survives(project):
    project.configure({"checkpoint": dict(every_steps=2, keep=1)})
    project.train(into="other")
    project.train()
    names = ["config.json", "run.json", "model.safetensors", "model_ema.safetensors", "model.masks.safetensors"]
    names += ["checkpoints/step_00000004/notes.txt", "checkpoints/step_00000006/notes.txt"]
    plant(project.run, names)
    theirs = project.folder / "other" / "checkpoints" / "step_00000004"
    before = contents(theirs)
    shutil.copytree(theirs, project.checkpoint(1))
    project.checkpoint(2).symlink_to(theirs)
    done = project.train("--resume", "--steps", 8)
    places = planted_in(project.run)
    assert places.keys() == set(names)
    assert all(Path(place).parent.name in done.stdout for name, place in places.items() if place != name)
    assert [path.name for path in project.checkpoint(4).iterdir()] == ["notes.txt"]
    assert places["model_ema.safetensors"] == "model_ema.safetensors"
    assert contents(theirs) == before and (project.checkpoint(1) / "manifest.json").exists()


def die_at_change(number):
    """Kill this process just before its `number`th change of the run folder."""
    changes = []

    def watch(event, arguments):
        writes = event in ("os.rename", "os.mkdir") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if writes and "/run/" in str(arguments[0]):
            changes.append(event)
            if len(changes) == number:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


@pytest.mark.parametrize(
    "number", [3, 6, 13, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 40) if n not in (3, 6, 13))]
)
def test_a_start_that_is_killed_can_be_repeated(project, number):
    project.start(prepare=functools.partial(die_at_change, number)).wait()
    has_steps = (project.run / "metrics.jsonl").exists() and project.records()
    project.train(*(["--resume"] if has_steps else []))
    assert [record["step"] for record in project.records()] == [1, 2, 3, 4]
    assert not list(project.run.glob("*.json.aside*"))


def test_a_copy_of_a_run_goes_on_with_nothing_set_aside(project):
    project.configure({"ema.decay": 0.5})
    project.train()
    shutil.copytree(project.run, project.folder / "copy", copy_function=shutil.copyfile)
    for run in ("run", "copy"):
        project.train("--resume", "--steps", 5, into=run)
        assert not list((project.folder / run).rglob("*.aside*"))
    assert_same_weights(project.weights("copy"), project.weights())


def is_free(folder):
    """As a job of an earlier release finds it."""
    code = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    return subprocess.run([sys.executable, "-S", "-c", code, folder / ".lock"], capture_output=True).returncode == 0


def test_the_lock_holds_while_the_folder_is_copied(tmp_path):
    folder = RunFolder(tmp_path / "run", may_hold_a_run=False)
    shutil.copytree(folder.path, tmp_path / "backup")
    assert not is_free(folder.path)
    with pytest.raises(InputError, match="Another run"):
        RunFolder(folder.path, may_hold_a_run=True)
    assert not is_free(folder.path)
    folder.close()
    assert is_free(folder.path)
    with (folder.path / ".lock").open("a") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        with pytest.raises(BlockingIOError):
            RunLock(folder.path)


class Orphan:
    """Kills its rank, and leaves a forked child that waits for a file."""

    def after_step(self, run, result):
        if Path("child").exists():
            return
        if child := os.fork():
            Path("child").write_text(str(child))
            os.kill(os.getpid(), signal.SIGKILL)
        os.closerange(0, 3)
        try:
            wait_for(Path("done").exists)
        finally:
            os._exit(0)


def test_a_child_that_outlives_its_rank_does_not_hold_the_lock(project):
    project.configure({"hooks": [dict(type=f"{__name__}:Orphan")]})
    command = project.start()
    try:
        wait_for(lambda: command.process.exitcode is not None)
        os.kill(int((project.folder / "child").read_text()), 0)
        assert is_free(project.run)
    finally:
        (project.folder / "done").touch()
    assert command.wait().returncode == -signal.SIGKILL


ODD = [b"", b"\r", b"lr halved here", b"[1, 2]", b"7", b"null", b'{"note": "mine"}', b'{"step": 9}', b"\xff\xfe\0"]
ODD += [b'{"split": "train"}', b'{"split": "test", "step": 9}', b'{"split": 0.5, "step": 0.25}', b"[" * 100_000]
ODD += [b'{"split": "train", "st']


@given(
    odd=st.lists(st.tuples(st.integers(0, 12), st.sampled_from(ODD))),
    step=st.integers(0, 6),
    start=st.sampled_from([b"", b"\xef\xbb\xbf"]),
    newline=st.sampled_from([b"\n", b"\r\n"]),
    last=st.sampled_from([b"", b'{"sp', b'{"split": "train", "step": 7, "lo', b"\0\0\0", b"my last word"]),
)
def test_a_resume_loses_no_line_of_the_metrics(tmp_path_factory, odd, step, start, newline, last):
    folder = tmp_path_factory.mktemp("metrics")
    records = [dict(split=split, step=i) for i in range(1, 7) for split in ("train", "val")]
    lines = [(json.dumps(record).encode() + newline, record["step"] <= step) for record in records]
    lines[0] = start + lines[0][0], lines[0][1]
    for place, line in odd:
        lines.insert(place, (line + newline, True))
    before = b"".join(line for line, _ in lines) + last
    (folder / "metrics.jsonl").write_bytes(before)
    writer = JsonLines(evaluated_at=step)
    writer.open(RunStart("id", folder, {}, step))
    writer.write([dict(split="train", step=step + 1)])
    writer.close("finished")
    expected = [line for line, stays in lines if stays] + ([last + b"\n"] if last.startswith(b"my") else [])
    after = (folder / "metrics.jsonl").read_bytes()
    assert after == b"".join(expected) + b'{"split": "train", "step": %d}\n' % (step + 1)
    aside = b"".join(path.read_bytes() for path in folder.glob("*.aside1"))
    assert before.endswith(aside) and after.startswith(before[: len(before) - len(aside)])


@given(st.lists(st.sampled_from(["step", "split", "x", "my_step", "my_my_step", "my_split"]), unique=True))
def test_no_value_replaces_a_field_or_another_value(names):
    values = {name: float(i) for i, name in enumerate(names)}
    record = make_record(dict(split="val", step=99), values, "my_")
    assert (record.pop("split"), record.pop("step")) == ("val", 99)
    assert list(record.values()) == list(values.values())
    assert all(record[name] == value for name, value in values.items() if name not in ("step", "split"))


class Clashing:
    def process(self, predictions, batch):
        return [0] * len(predictions)

    def compute(self, records):
        return dict(step=0.25, split=0.5)


def test_scores_that_are_named_like_fields_are_logged_beside_them(project):
    settings = {"data.val": toy("Points", count=2), "evaluation.metric": dict(type=f"{__name__}:Clashing")}
    project.configure(settings | {"checkpoint.best.key": "step", "train.tensorboard": True})
    project.train()
    (record,) = project.records(split="val")
    assert (record["step"], record["metric_step"], record["metric_split"]) == (4, 0.25, 0.5)
    assert project.info()["best_step"] == 4
