"""A config means what was typed."""

import json
from collections.abc import Sequence

import mmengine
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.project import BASE
from zerotrain.config.build import check_spec
from zerotrain.config.read.formats import parse
from zerotrain.config.read.resolving import check_config, override, parse_overrides, parse_word, to_json
from zerotrain.errors import InputError

TEXT = ["000010", "000008", "2011_09_26", "2024-01-15", "2024-13-45", "12:30", "1:30.5", "12e4567", "my corpus", "="]
NUMBERS = {"0": 0, "-12": -12, "1_000": 1000, "1e-4": 1e-4, "3E2": 300.0, "1.e3": 1e3, "-.5": -0.5, "0.10": 0.1}
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
WORDS = st.text("01789e_:.-, ab[(", max_size=7)


@pytest.mark.parametrize(("word", "value"), [*zip(TEXT, TEXT, strict=True), *NUMBERS.items(), ('"3e2"', "3e2")])
def test_a_word_means_the_same_in_yaml_and_on_the_command_line(word, value):
    assert repr(parse(f"key: {word}", ".yaml")["key"]) == repr(value) == repr(parse_overrides([f"key={word}"])["key"])


def test_yaml_keeps_its_other_forms():
    text = "a: &a {x: yes, y: off, z: ~}\nb: {<<: *a, x: no}\nc: [0x1F, -.inf, !!python/tuple [1, 2]]"
    assert parse(text, ".yaml") == yaml.full_load(text)


@given(st.recursive(FLOATS | st.integers() | WORDS | st.booleans() | st.none(), st.lists, max_leaves=6))
def test_what_json_and_python_write_is_read_back(value):
    for suffix in (".json", ".yaml"):
        assert repr(parse(json.dumps([value]), suffix)) == repr([value])
    assert repr(parse_word(repr([value]))) == repr([value])


@given(st.integers(0, 99999))
def test_a_padded_number_is_text_and_decimal_where_a_number_is_needed(number):
    word = parse(f"{number:06d}", ".yaml")
    assert word == f"{number:06d}" and check_config(override(BASE, {"train.seed": word})).train.seed == number


@pytest.mark.parametrize(
    "word", ["a,b", "[a, b]", '"[(1,2),(3,4)]"', "'a','b'", "(1,)", "[]", "", "a,", "TRUE", "None", "yes", "*.[0-9]*"]
)
def test_mmengines_words_keep_their_meaning(word):
    assert repr(parse_word(word)) == repr(mmengine.DictAction._parse_iterable(word))


def annotated(rate: "float | None", sizes: Sequence[int], tag: str, other): ...


def test_text_becomes_a_number_only_where_one_is_needed(read):
    values = read("a.yaml", "_base_: base.json\noptimizer: {lr: '1e-3'}\nengine: {timeout: 30:00, memory: '2e9'}")
    config = check_config(values)
    assert (config.optimizer.lr, config.engine.timeout) == (0.001, 1800)
    assert check_spec(dict(type="e2ec", widths=["08", "1e1"]), "model")[1] == dict(widths=[8, 10])
    mine = dict(type=f"{__name__}:annotated", rate="1e-3", sizes=("04", 5), tag="3e2", other="3e2")
    assert check_spec(mine, "model")[1] == dict(rate=0.001, sizes=(4, 5), tag="3e2", other="3e2")


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.json", '{"model": {"tag": "3e2"}}'), ("a.py", "model = dict(tag='3e2')"), ("a.yml", "model:\n  tag: '3e2'")],
)
def test_quoted_text_survives_a_base_and_a_windows_editor(read, name, text):
    assert read(name, "\ufeff" + text.replace("\n", "\r\n")) == dict(model=dict(tag="3e2"))
    assert read("child.yaml", f"_base_: {name}") == dict(model=dict(tag="3e2"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "train: {}\nmodel: {}\ntrain: {}", "train is given twice, on lines 1 and 3"),
        ("a.yaml", "hooks:\n- {x: 1, 'x': 2}", "hooks.0.x is given twice on line 2"),
        ("a.json", '{"train": {"steps": 1, "steps": 2}}', "steps is given twice"),
        ("a.py", "train = {}\ntrain = dict(steps=2)", "train is given twice, on lines 1 and 2"),
        ("a.py", "train = {'steps': 1, 'steps': 2}", "steps is given twice"),
        ("a.yaml", "- 1", "it must hold keys"),
        ("a.yaml", "train: [1\nmodel: 2", "line 2"),
        ("a.yaml", "train:\n\tsteps: 1", "line 2.*not tabs"),
        ("a.yaml", "_base_: a.yaml", "it is its own _base_"),
    ],
)
def test_a_faulty_file_is_named_even_as_a_base(read, name, text, message):
    with pytest.raises(InputError, match=f"{name}: {message}"):
        read(name, text)
    with pytest.raises(InputError, match=f"{name}: {message}"):
        read("child.py", f"_base_ = '{name}'")


@pytest.mark.parametrize(
    "text",
    [
        "scheduler = dict(type='my_project.scheduler:Warm')",
        "scheduler: dict = {}\n'''The scheduler.'''",
        "scheduler = {}\nscheduler['type'] = 'cosine'\nscheduler.update(warmup=2)",
    ],
)
def test_a_misspelt_section_is_an_error(read, text):
    with pytest.raises(InputError, match=r"Unknown key scheduler\. Did you mean schedule"):
        check_config(read("a.py", f"_base_ = 'base.json'\n{text}"))


def test_python_configs_read_as_mmengine_reads_them(read, tmp_path):
    read(
        "first.py",
        "_base_ = 'base.json'\nwidth, a = 3, 4\ndepth = 5\nroot = '#'\nwork_dir = f'#{root}'\nlate = 6\nlast = 7",
    )
    text = """from math import pi
_base_ = ['first.py']
name = 'x'
for i in range(2):
    model = dict(width={{_base_.depth}}, late=_base_.late, last=_base_['last'], file='{{fileBasenameNoExtension}}')
train = dict(seed=1)
train = dict(train, steps=9)
if pi > 3:
    train = dict(train, log_every=2)
alias = model
alias['tag'] = '{name}'.format(**locals())
data = dict(train=dict(_delete_=True, type='a:b'))
"""
    values, theirs = read("a.py", text), mmengine.Config.fromfile(tmp_path / "a.py", lazy_import=False)
    assert values == {key: theirs[key] for key in (*BASE, "work_dir")}


def checked(values, *words):
    return check_config(override(values, parse_overrides(words)))


@pytest.mark.parametrize("word", ["milestones=2,4", "step_size=2", "min_lr=1e-5", "gamma=0.1", "pct_start=0.2"])
def test_a_schedules_key_needs_a_type(word):
    with pytest.raises(InputError, match=f"schedule.{word.partition('=')[0]} needs schedule.type="):
        checked(BASE, f"schedule.{word}")


def test_keys_that_would_have_no_effect_are_refused_together():
    groups = [dict(match=["*"], optimizer=dict(type="sgd", betas=(0.5, 0.5)))]
    values = BASE | dict(optimizer=dict(type="sgd", eps=1e-6, groups=groups), schedule=dict(type="cosine", gamma=0.1))
    with pytest.raises(InputError) as refusal:
        checked(values)
    eps, gamma, betas = str(refusal.value).splitlines()
    assert eps == 'optimizer.eps has no effect with optimizer.type="sgd". Leave it out, or use "adam" or "adamw".'
    assert gamma.startswith('schedule.gamma has no effect with schedule.type="cosine".')
    assert betas.startswith("optimizer.groups[0].optimizer.betas has no effect")


def test_the_keys_of_a_replaced_type_pass_in_silence(read, capsys):
    text = "_base_: base.json\noptimizer: {type: sgd, momentum: 0.9}\nschedule: {type: multistep, milestones: [2]}"
    parent = read("a.yaml", text)
    child = read("b.yaml", "_base_: a.yaml\noptimizer: {type: adam}\nschedule: {type: cosine}")
    grandchild = read("c.py", "_base_ = 'b.yaml'\nschedule = dict(warmup=1)")
    assert checked(child) == checked(parent, "optimizer.type=adam", "schedule.type=cosine")
    assert checked(grandchild, "optimizer.lr=1").optimizer.momentum == 0
    back = checked(child, "optimizer.type=sgd", "schedule.type=multistep")
    assert (back.optimizer.momentum, back.schedule.milestones) == (0.9, [2])
    assert not capsys.readouterr().err
    with pytest.raises(InputError, match="milestones has no effect"):
        checked(child, "schedule.milestones=[3]")


def test_a_stored_config_is_quiet_whatever_it_holds(read, capsys):
    stored = to_json(check_config(BASE))
    stored["schedule"] |= dict(milestones=[2, 4], gamma=0.5)
    values = read("config.json", json.dumps(stored))
    assert to_json(check_config(values)) == stored
    checked(values, "schedule.warmup=2", "optimizer.type=sgd")
    assert not capsys.readouterr().err
    with pytest.raises(InputError, match="min_lr has no effect"):
        checked(values, "schedule.min_lr=0.1")


def test_an_override_of_the_warmup_replaces_its_other_form():
    values = BASE | dict(schedule=dict(warmup=20))
    schedule = checked(values, "schedule.warmup_ratio=0.1").schedule
    assert (schedule.warmup, schedule.warmup_ratio) == (None, 0.1)
    with pytest.raises(InputError, match="at most one of"):
        checked(BASE | dict(schedule=dict(warmup=20, warmup_ratio=0.1)))


def test_a_padded_word_is_always_text():
    text = "{fold: 03, sequences: [00, 07, 10], frames: [000007, 000010], quoted: ['03'], frame: 000010}"
    expected = dict(fold="03", sequences=["00", "07", 10], frames=["000007", "000010"], quoted=["03"], frame="000010")
    assert parse(text, ".yaml") == expected
    assert [parse_word(word) for word in ("03", "[00,07,10]", "[000007,000010]", "['03']", "000010")] == [
        *expected.values()
    ]
