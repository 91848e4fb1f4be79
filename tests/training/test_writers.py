"""A user's own writers, and the real MLflow and Weights & Biases with no network."""

import json
import socket

import pytest

from tests.project import assert_same_weights, files_with, one_message, toy
from tests.training.my_writers import own
from zerotrain.errors import InputError
from zerotrain.integrations.trackers.mlflow import MlflowWriter
from zerotrain.protocols import RunStart

PRIVATE = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:9"}
SCORED = {"data.val": toy("Points", count=9), "evaluation.metric": own("Drawing"), "evaluation.every_steps": 2}
STOPPED = {"hooks": [toy("Act", at=3, action="SIGTERM")], "train.steps": 6}


def diary(project):
    return [json.loads(line) for line in (project.folder / "diary.jsonl").read_text().splitlines()]


def test_a_writer_gets_what_the_run_folder_gets_over_a_resume(project):
    project.configure(
        SCORED | STOPPED | {"writers": [own("Diary")], "evaluation.pictures": 2, "train.tensorboard": True}
    )
    project.train("--nproc", 2)
    project.train("--resume")
    events, run = diary(project), project.info()["id"]
    lines = (project.run / "metrics.jsonl").read_text().splitlines()
    assert [event[1] for event in events if event[0] == "write"] == list(map(json.loads, lines))
    pictures = [["pictures", step, {"0": True, "1": True}] for step in (2, 4, 6)]
    assert [event for event in events if event[0] != "write"] == [
        *(["open", run, 0, 0.01], pictures[0], ["close", "stopped"]),
        *(["open", run, 3, 0.01], *pictures[1:], ["close", "finished"]),
    ]
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(project.run / "tensorboard")).Reload()
    assert [image.step for image in board.Images("pictures/1")] == [2, 4, 6]
    assert b'"lr": 0.01' in board.Tensors("config/text_summary")[-1].tensor_proto.string_val[0]


def test_a_writer_hears_of_a_failure_on_another_rank(project):
    project.configure({"model.fault": "nan", "data.shuffle": False, "writers": [own("Diary")]})
    project.train("--nproc", 2, ok=False)
    assert diary(project)[-1] == ["close", "failed"] and diary(project)[-2][1]["step"] == 3


def test_writers_that_fail_or_stall_change_nothing(project):
    project.configure(SCORED)
    project.train("--nproc", 2, into="without")
    faults = [("open", "fail"), ("write", "fail"), ("close", "fail"), ("write", "stall"), ("close", "stall")]
    writers = [own("Unreliable", method=method, fault=fault) for method, fault in faults]
    project.configure(
        SCORED | {"writers": [*writers, own("Diary")], "evaluation.metric.broken": True, "engine.timeout": 12}
    )
    done = project.train("--nproc", 2)
    assert done.stdout.count("the server is down. Training goes on") == 3
    assert done.stdout.count("has not finished in time") == 2 and "get no pictures" in done.stdout
    assert_same_weights(project.weights(), project.weights("without"))
    assert len([event for event in diary(project) if event[0] == "write" and event[1]["step"]]) == 6


@pytest.mark.parametrize(
    ("writer", "words"),
    [
        (toy("Counter"), "needs a method write"),
        (own("Misspelt"), "Did you mean write_pictures"),
        (dict(type="mlflow", uri="x"), "Unknown key writers[0].uri"),
    ],
)
def test_a_mistake_in_a_writer_stops_the_run_before_it_starts(project, writer, words):
    project.configure({"writers": [writer]})
    one_message(project.train("--nproc", 2, ok=False), words)


def test_mlflow_keeps_one_run_over_a_kill(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    uri = f"sqlite:///{project.folder}/tracked.db"
    tags = dict(source="https://me:PLANTED-1@data.example/a")
    writers = [dict(type="mlflow", tracking_uri=uri, experiment="toys", tags=tags)]
    secret = {"data.train.root": "{{$TOKEN:}}", "checkpoint.every_steps": 2}
    project.configure(SCORED | secret | {"writers": writers})
    variables = PRIVATE | {"TOKEN": "PLANTED-2"}
    project.train("--steps", 3, env=variables)
    # As after a kill, the tracker has a step that the checkpoint lacks.
    done = project.train("--steps", 6, "--resume", project.checkpoint(2), env=variables)
    assert "warning" not in done.stdout
    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("toys").experiment_id])
    history = client.get_metric_history(run.info.run_id, "train/loss")
    assert sorted((m.step, m.value) for m in history) == [(r["step"], r["loss"]) for r in project.records()]
    assert (run.info.status, run.info.run_name, run.data.metrics["val/AP_0.5"]) == ("FINISHED", "run", 0.25)
    assert (run.data.params["optimizer.lr"], run.data.params["data.train.root"]) == ("0.01", "{{$TOKEN:}}")
    assert len(client.list_artifacts(run.info.run_id, "pictures/step_00000006")) == 4
    texts = mlflow.artifacts.load_dict(f"{run.info.artifact_uri}/texts/step_00000006/val.json")
    assert texts == [dict(answer="<b>9</b>\n# é")]
    assert mlflow.artifacts.load_dict(f"{run.info.artifact_uri}/config/step_00000002.json")["train"]["steps"] == 6
    assert run.data.tags["source"] == "https://me:{{secret}}@data.example/a"
    assert files_with(project.folder, "PLANTED") == [project.folder / "toy.json"]

    client.delete_experiment(run.info.experiment_id)
    with pytest.raises(InputError, match=r'"toys" is deleted. Restore it .* or give the writer another'):
        MlflowWriter(uri, "toys").open(RunStart("other", project.run, {}, 0))


def offline_records(path):
    """A .wandb file is LevelDB's log after a header of 7 bytes: blocks of 32 KiB, and records in parts."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, parts = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        at += left if (left := -at % 32768) < 7 else 0
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        parts, at = parts + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def test_wandb_offline_keeps_one_run_over_a_stop(project):
    pytest.importorskip("wandb")
    writer = dict(type="wandb", project="toys", mode="offline", config=dict(api_key="PLANTED-1"))
    project.configure(SCORED | STOPPED | {"writers": [writer], "data.train.root": "https://me:PLANTED-2@data.example"})
    variables = PRIVATE | {"HOME": str(project.folder)}
    assert (
        "warning"
        not in project.train("--nproc", 2, env=variables).stdout + project.train("--resume", env=variables).stdout
    )
    records = [
        record for path in sorted(project.run.glob("wandb/offline-*/*.wandb")) for record in offline_records(path)
    ]
    assert [r.run.run_id for r in records if r.HasField("run")] == [project.info()["id"]] * 2
    histories = [r.history.item for r in records if r.HasField("history")]
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items} for items in histories]
    assert [(row["_step"], row["train/loss"]) for row in rows] == [(r["step"], r["loss"]) for r in project.records()]
    assert [row["_step"] for row in rows if "val/error" in row and "pictures/3" in row] == [2, 4, 6]
    tables = [json.loads(path.read_text()) for path in project.run.glob("wandb/offline-*/files/**/*.table.json")]
    assert [table["data"] for table in tables] == [[["<b>9</b>\n# é"]]] * 3
    configs = {item.key: item.value_json for r in records for item in r.config.update}
    assert json.loads(configs["optimizer"])["lr"] == 0.01
    ends = [r.exit.exit_code if r.HasField("exit") else "preempting" for r in records if _is_an_end(r)]
    assert ends == ["preempting", 1, 0]
    assert not files_with(project.run, "PLANTED")


def _is_an_end(record):
    return record.WhichOneof("record_type") in ("exit", "preempting")


@pytest.mark.slow
@pytest.mark.ci
def test_the_real_trackers_with_a_server_that_never_answers(project):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        project.configure(
            {"writers": [dict(type="mlflow", tracking_uri=address), dict(type="wandb")], "engine.timeout": 15}
        )
        variables = {"WANDB_BASE_URL": address, "WANDB_API_KEY": "0" * 40, "HOME": str(project.folder)}
        done = project.start(env=PRIVATE | variables).wait(timeout=120)
    assert done.returncode == 0 and done.stdout.count("has not finished in time") == 2 and project.info()["finished"]
