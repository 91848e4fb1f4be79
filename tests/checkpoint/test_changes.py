"""A resume says what has changed."""

import json
import shutil
from pathlib import Path

from tests.project import toy


def test_each_changed_key_is_named_with_both_values(project):
    project.configure({"hooks": [toy("Act", at=99, action="stop")]})
    project.train()
    assert "differs" not in project.train("--resume").stdout
    changes = ["train.clip_norm=0.5", "optimizer.betas=[0.8,0.9]", "hooks.0.at=98", "data.train.log=reads.txt"]
    said = project.train("--resume", "--steps", 6, "--cfg-options", *changes).stdout
    assert {line.strip() for line in said.splitlines() if " -> " in line} == {
        "train.steps: 4 -> 6",
        "train.clip_norm: 1.0 -> 0.5",
        "optimizer.betas: [0.9, 0.999] -> [0.8, 0.9]",
        "hooks.0.at: 99 -> 98",
        'data.train.log: not set -> "reads.txt"',
    }


def test_keys_that_are_newer_than_a_checkpoint_are_no_change(project):
    fixture = Path(__file__).parent / "format_1" / "step_00000003"
    (project.folder / "toy.json").write_text(json.dumps(json.loads((fixture / "manifest.json").read_text())["config"]))
    shutil.copytree(fixture, project.checkpoint(3))
    assert "differs" not in project.train("--resume").stdout
    assert project.info()["resumed_from_step"] == 3


def test_a_data_set_of_another_size_is_named_and_the_epoch_goes_on(project):
    project.train("--epochs", 2)
    done = project.train("--resume", "--epochs", 3, "--cfg-options", "data.train.count=12")
    assert "had 30 samples, and now has 12" in done.stdout
    assert [(record["step"], record["epoch"]) for record in project.records()[9:]] == [(10, 1), (11, 2), (12, 2)]


def test_a_new_best_key_starts_afresh(project):
    settings = {"data.val": toy("Points", count=2), "evaluation": dict(metric=toy("MeanError"), every_steps=2)}
    project.configure(settings | {"checkpoint.best.key": "samples"})
    project.train()
    assert project.info()["best_step"] == 2
    former = {path.name: path.read_bytes() for path in project.checkpoint(2).iterdir()}
    changes = ["--cfg-options", "checkpoint.best.key=error", "checkpoint.keep=1"]
    project.train("--resume", *changes)
    done = project.train("--resume", "--steps", 6, *changes)
    (kept,) = (project.run / "checkpoints").glob("*.aside*")
    assert project.saved() == [6] and {path.name: path.read_bytes() for path in kept.iterdir()} == former
    assert project.records(split="val")[-1]["error"] < 2, "it would lose against the old key's score"
    assert project.info()["best_step"] == 6 and "step_00000002 was the best" in done.stdout


def test_a_smaller_keep_names_what_it_will_delete(project):
    project.train("--cfg-options", "checkpoint.every_steps=1", "checkpoint.keep=9")
    done = project.train("--resume", "--steps", 5)
    assert project.saved() == [3, 4, 5]
    assert "will delete" in done.stdout and "step_00000001, step_00000002" in done.stdout
