"""Several validation sets."""

import json

import pytest

from tests.project import BASE, one_message, toy
from zerotrain.config.read.resolving import check_config, override
from zerotrain.errors import InputError

SETS = {
    "data.val": dict(day=toy("Points", count=5), night=toy("Points", count=11)),
    "evaluation.metric": toy("MeanError"),
}


def test_each_set_has_the_scores_that_it_would_have_alone(project):
    best = {"checkpoint.best": dict(key="ema/night/error", mode="min"), "evaluation.every_steps": 2, "ema.decay": 0.5}
    project.configure(SETS | best)
    project.train("--nproc", 2, "--zero", 3)
    *_, last = scores = project.records(split="val")
    assert (last["day/samples"], last["night/samples"], last["ema/day/samples"]) == (5, 11, 5)
    assert project.info()["best_step"] == min(scores, key=lambda record: record["ema/night/error"])["step"]
    both = json.loads(project.zerotrain("eval", "toy.json", "run", "--json", "--data-root", ".").stdout)
    project.configure(SETS | {"data.val": toy("Points", count=11)})
    alone = json.loads(project.zerotrain("eval", "toy.json", "run", "--json").stdout)
    assert both["night/error"] == alone["error"] == pytest.approx(last["night/error"]) != both["day/error"]


@pytest.mark.parametrize(("key", "hint"), [("error", "day/error"), ("night/eror", "night/error")])
def test_a_best_score_that_no_set_has_is_refused_before_the_first_step(project, key, hint):
    project.configure(SETS | {"checkpoint.best.key": key})
    one_message(project.train(ok=False), f'no score is called "{key}"', hint)
    assert not project.records()


def test_names_and_specs_are_checked_and_a_set_can_be_taken_out():
    def sets(val):
        return check_config(override(BASE, {"data.val": val})).data.val_sets

    assert list(sets(dict(day=toy("Points"), night=None))) == ["day"] and sets(dict(day=None)) == {}
    for val, words in [
        ({"../up": toy("Points")}, "cannot name scores and a folder"),
        ({"ema": toy("Points")}, "cannot name scores and a folder"),
        (dict(day=dict(count=3)), r"data\.val\.day\.type must be"),
        (dict(count=3), r"data\.val\.type must be"),
    ]:
        with pytest.raises(InputError, match=words):
            sets(val)


def test_the_doctor_finds_a_set_whose_name_ends_in_a_dot(project):
    project.configure({"data.val": {"misc.": toy("Points", count=5)}})
    assert "read 5 of 5 samples" in project.zerotrain("doctor", "toy.json", "--no-ranks", "--backend", "torch").stdout
