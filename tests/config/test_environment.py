"""A value from the environment reaches the user's code, and only its reference is stored."""

import dataclasses
import json
import os
import pickle
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.project import BASE
from zerotrain.config import references
from zerotrain.config.read.resolving import check_config, override, parse_overrides, to_json, with_engine
from zerotrain.errors import InputError
from zerotrain.integrations.mmengine.translation import translate

SECRET = "hunter2-hunter3"
QUOTED = {
    "a.yaml": "_base_: base.json\nmodel: {token: 'key {{$TOKEN:none}}'}",
    "b.yaml": '_base_: base.json\nmodel: {token: "key {{ $TOKEN : none }}"}',
    "a.json": '{"_base_": "base.json", "model": {"token": "key {{$TOKEN:none}}"}}',
    "a.py": "_base_ = 'base.json'\nmodel = dict(token='key {{$TOKEN:none}}')",
    "b.py": "import os\n_base_ = 'base.json'\nmodel = dict(token='key ' + os.getenv('TOKEN', 'none'))",
}


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)


@pytest.mark.parametrize("name", QUOTED)
def test_a_stored_reference_is_resolved_anew(read, monkeypatch, capfd, name):
    config = check_config(read(name, QUOTED[name]))
    assert config.model["token"] == f"key {SECRET}" and type(config.model["token"]) is str
    stored = to_json(dataclasses.replace(with_engine(config, zero=1), work_dir=None))
    assert stored["model"]["token"] == "key {{$TOKEN:}}"
    assert SECRET not in f"{stored} {config} {capfd.readouterr()}"
    monkeypatch.setenv("TOKEN", "another")
    for again in (check_config(read("config.json", json.dumps(stored))), check_config(stored)):
        assert again.model["token"] == "key another" and to_json(again) == stored
    monkeypatch.delenv("TOKEN")
    assert check_config(read(name, QUOTED[name])).model["token"] == "key none"
    with pytest.raises(InputError, match=r"config\.json: model\.token needs the environment variable TOKEN"):
        read("config.json", json.dumps(stored))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(sorted(QUOTED)), st.text("'\"\\#{}$:,\n é1", min_size=1))
def test_a_value_may_hold_any_character(read, name, middle):
    with mock.patch.dict(os.environ, TOKEN=f"AB{middle}CD"):
        config = check_config(read(name, QUOTED[name]))
    assert config.model["token"] == f"key AB{middle}CD" and to_json(config)["model"]["token"] == "key {{$TOKEN:}}"


def test_bare_placeholders_give_numbers_and_lists(read, monkeypatch):
    for name, value in dict(N="2", RATE="1e-4", DROPS="8,11").items():
        monkeypatch.setenv(name, value)
    text = "model: {n: {{$N:1}}, m: 2, lr: {{$RATE:1}}, at: [{{$DROPS:1}}], token: {{$TOKEN:}}, '{{$TOKEN:}}': 0}"
    config = check_config(read("a.yaml", f"_base_: base.json\n{text}"))
    assert config.model == {**BASE["model"], "n": 2, "m": 2, "lr": 1e-4, "at": [8, 11], "token": SECRET, SECRET: 0}
    stored = to_json(config)
    assert [stored["model"][key] for key in ("n", "m", "lr", "token")] == [
        "{{$N|int}}",
        2,
        "{{$RATE|float}}",
        "{{$TOKEN:}}",
    ]
    monkeypatch.setenv("N", "3")
    assert repr(check_config(stored).model["n"]) == "3"
    monkeypatch.setenv("N", "three")
    with pytest.raises(InputError, match=r"model\.n needs a whole number in the environment variable N"):
        check_config(stored)


def test_what_python_makes_of_a_value_is_recognised(read, tmp_path, monkeypatch):
    for name, value in dict(
        ROOT="/home/ann/", PIN="4711", LINE="with-newline\n", PAIR="ann:password1", SPLIT="train"
    ).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "my_keys.py").write_text("import os\nKEY = os.environ['TOKEN']")
    text = """import os, pathlib
from my_keys import KEY
_base_ = 'base.json'
model = dict(key=[KEY], path=pathlib.Path(os.environ['ROOT']) / 'kitti', pin=int(os.environ['PIN']),
    line=os.environ['LINE'].strip(), password=os.environ['PAIR'].split(':')[1],
    file=os.path.expandvars('$SPLIT.txt'), fixed='data/train.txt')
"""
    config = check_config(read("a.py", text))
    assert (config.model["path"], config.model["password"]) == (Path("/home/ann/kitti"), "password1")
    assert to_json(config)["model"] == BASE["model"] | {
        "key": ["{{$TOKEN:}}"],
        "path": "{{$ROOT:}}kitti",
        "pin": "{{$PIN|int}}",
        "line": "{{$LINE|strip}}",
        "password": "{{$PAIR|part}}",
        "file": "{{$SPLIT:}}.txt",
        "fixed": "data/train.txt",
    }
    with pytest.raises(InputError, match=r"model\.password was cut out of the environment variable PAIR"):
        check_config(to_json(config))


def test_an_override_may_bring_a_reference_or_replace_one(read):
    values = override(read("a.py", QUOTED["a.py"]), parse_overrides(["model.token=None", "model.key={{$TOKEN:x}}"]))
    config = check_config(values)
    assert config.model["key"] == SECRET
    assert to_json(config)["model"] == BASE["model"] | dict(token=None, key="{{$TOKEN:}}")


def test_a_rank_that_gets_the_config_by_pickle_hides_the_value_too(read):
    values = read("a.yaml", QUOTED["a.yaml"])
    for pickled, finish in [(pickle.dumps(values), check_config), (pickle.dumps(check_config(values)), lambda c: c)]:
        references._hidden.clear()
        assert to_json(finish(pickle.loads(pickled)))["model"]["token"] == "key {{$TOKEN:}}"
        assert references.hide(f"No such file: /{SECRET}/a") == "No such file: /{{$TOKEN:}}/a"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "_base_: base.json\ntrain: {steps: '{{$TOKEN:}}'}"),
        ("a.py", "import os\ntrain = dict(steps=int(os.environ['TOKEN']))"),
        ("a.py", "train = dict(steps={{$TOKEN:1}} + [)"),
        ("a.yaml", "train: [{{$TOKEN:1}}"),
    ],
)
def test_an_error_does_not_show_the_value(read, name, text):
    with pytest.raises(InputError) as caught:
        check_config(read(name, text))
    assert "hunter" not in str(caught.value)


def test_references_survive_the_translation_of_a_runners_config(read):
    text = """import os, pathlib
model = dict(type='Net', keys=('{{$TOKEN:}}', 1))
train_dataloader = dict(dataset=dict(type='Set', data_root=pathlib.Path(os.environ['TOKEN'])))
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.1))
train_cfg = dict(by_epoch=False, max_iters=2)
"""
    config = check_config(translate(read("a.py", text), {}, {}))
    assert config.data.train["root"] == config.data.train["config"]["data_root"] == SECRET
    assert SECRET not in json.dumps(to_json(config))


def test_a_programs_own_objects_are_not_copied():
    seen = []
    config = check_config(override(BASE, {"model.seen": seen, "model.token": "{{$TOKEN:}}"}))
    assert config.model["seen"] is seen and config.model["token"] == SECRET
