import json
import math
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.launch import REPO, run
from tests.project import BASE
from zerotrain.config.build import build, check_spec, locate
from zerotrain.config.builtins import BUILTINS
from zerotrain.config.read.files import find_config, read_config
from zerotrain.config.read.resolving import check_config, override, parse_overrides, to_json, with_engine
from zerotrain.errors import InputError
from zerotrain.utils.sizes import parse_size

SHIPPED = sorted(path for path in (REPO / "configs").glob("[!_]*/[!_]*.py"))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("engine.zeroo", 2, "Unknown key engine.zeroo. Did you mean zero?"),
        ("optimiser", {}, "Did you mean optimizer?"),
        ("engine.zero", True, "engine.zero must be 0 or 1 or 2 or 3, not True"),
        ("engine.zero", "2", "not '2'"),
        ("optimizer.lr", "fast", "optimizer.lr must be a number"),
        ("optimizer.lr", math.nan, "optimizer.lr must be at least 0"),
        ("optimizer.betas", [0.9], "a list of 2 values"),
        ("optimizer.groups", [dict(match="*.bias")], r"optimizer.groups\[0\].match must be a list"),
        ("optimizer.momentum", 0.9, "belong to sgd"),
        ("train.steps", 0, "train.steps must be at least 1"),
        ("train.steps", 1.5, "a whole number"),
        ("train.steps", None, "exactly one of train.steps and train.epochs"),
        ("model", "gpt", "model must be a dict"),
        ("model", {"width": 3}, "model.type must be"),
        ("engine.bucket_size", "12 bananas", "engine.bucket_size must be a size"),
        ("engine.half_weights", True, "needs engine.precision"),
        ("engine.options", {"deepsped": {}}, "A key of engine.options"),
        ("schedule.type", "multistep", "needs schedule.milestones"),
        ("evaluation.every_steps", 5, "need data.val"),
        ("train.steps.more", 5, "Cannot set train.steps.more"),
    ],
)
def test_a_bad_value_is_named(key, value, message):
    with pytest.raises(InputError, match=message):
        check_config(override(BASE, {key: value}))


def test_a_value_is_taken_as_it_was_given_and_not_as_pydantic_would_take_it():
    config = check_config(override(BASE, {"optimizer.lr": 1, "train.steps": 2.0, "engine.keep_fp32": ("a",)}))
    assert repr((config.optimizer.lr, config.train.steps, config.engine.keep_fp32)) == "(1, 2, ['a'])"
    for key, value in [("train.steps", True), ("data.shuffle", "no"), ("data.shuffle", 1), ("engine.keep_fp32", {"a"})]:
        with pytest.raises(InputError, match=f"{key} must be"):
            check_config(override(BASE, {key: value}))


def test_the_commands_import_neither_pydantic_nor_torch_for_their_help():
    imported = run(sys.executable, "-X", "importtime", "-m", "zerotrain", "--help").stderr.split()
    assert "zerotrain.session" in imported and not {"pydantic", "torch", "mmengine"} & set(imported)


def test_a_given_default_is_told_from_a_default_and_from_a_later_choice():
    config = with_engine(check_config(override(BASE, {"engine.accumulate": 1})), recompute=["middle"])
    assert {"engine.accumulate", "engine.zero"} <= config.given
    assert not {"engine.offload", "engine.recompute", "schedule"} & config.given
    assert "given" not in to_json(config)
    with pytest.raises(InputError, match="Unknown key given"):
        check_config(BASE | {"given": []})


@given(
    st.sampled_from(
        sorted(f"{s}.{k}" for s, v in to_json(check_config(BASE)).items() if isinstance(v, dict) for k in v)
    ),
    st.data(),
)
def test_any_value_is_taken_or_refused_and_what_is_taken_survives_json(key, data):
    leaves = st.none() | st.booleans() | st.integers(-3, 9) | st.floats(-2, 2) | st.text(max_size=3)
    value = data.draw(leaves | st.lists(leaves, max_size=2) | st.dictionaries(st.text(max_size=2), leaves, max_size=2))
    try:
        config = check_config(override(BASE, {key: value}))
    except InputError as error:
        assert key.split(".")[0] in str(error) or key.split(".")[1] in str(error)
    else:
        assert check_config(json.loads(json.dumps(to_json(config)))) == config


def test_an_override_replaces_its_rival():
    config = check_config(
        override(BASE, parse_overrides(["train.epochs=3", "data.batch_size_per_rank=2", "optimizer.lr=1e-4"]))
    )
    assert (config.train.steps, config.train.epochs, config.data.global_batch(4), config.optimizer.lr) == (
        None,
        3,
        8,
        1e-4,
    )


def test_yaml_exponents_are_numbers_and_bases_merge(tmp_path):
    (tmp_path / "base.json").write_text(json.dumps(BASE))
    (tmp_path / "child.yaml").write_text(
        "_base_: base.json\noptimizer: {lr: 1e-4}\ntrain: {steps: 1e3}\nmodel: {name: '1e5x'}"
    )
    config = check_config(read_config(tmp_path / "child.yaml"))
    assert (config.optimizer.lr, config.train.steps, config.model["name"]) == (1e-4, 1000, "1e5x")
    assert config.data.batch_size == 6


@pytest.mark.parametrize(("name", "words"), [("a.yaml", "a.yaml is empty"), ("a.JSON", "in lower case")])
def test_a_file_that_is_no_config_is_named(tmp_path, name, words):
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=words):
        read_config(tmp_path / name)


def test_python_configs_may_import_and_use_variables_but_not_drop_a_setting(tmp_path):
    (tmp_path / "base.json").write_text(json.dumps(BASE))
    text = "import math\nfrom math import sqrt\n_base_ = 'base.json'\nangle = math.pi\nmodel = dict(turn=angle)\n"
    (tmp_path / "good.py").write_text(text)
    (tmp_path / "bad.py").write_text(text + "lr = 0.1  # the lr\n")
    assert check_config(read_config(tmp_path / "good.py")).model["turn"] == math.pi
    with pytest.raises(InputError, match="Unknown key lr"):
        check_config(read_config(tmp_path / "bad.py"))


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_shipped_configs_are_valid_and_found_by_name(path):
    assert find_config(f"{path.parent.name}/{path.stem}") == path
    config = check_config(read_config(path))
    for spec in filter(None, [config.model, config.data.train, config.data.val, config.evaluation.metric]):
        assert callable(check_spec(spec, "spec")[0])


@pytest.mark.parametrize("name", BUILTINS)
def test_every_built_in_name_resolves(name):
    assert callable(locate(name, "model"))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (dict(type="gtp"), "Did you mean gpt"),
        (dict(type="gpt", layer=2), "Unknown key model.layer. Did you mean layers"),
        (dict(type="gpt", layers="two"), "model.layers must be a whole number"),
        (dict(type="e2ec", widths=16), "model.widths must be a list"),
        (dict(type="text"), "needs model.root"),
        (dict(type="tests.toy:Nett"), "Did you mean Net"),
        (dict(type="absent:Net"), "No module named 'absent'"),
    ],
)
def test_a_bad_type_or_argument_is_named(spec, message):
    with pytest.raises(InputError, match=message):
        build(spec, "model")


def test_sizes():
    assert [parse_size(s, "size") for s in ("12MiB", "1.5 GB", "2g", 77)] == [12 * 2**20, 15 * 10**8, 2**31, 77]
