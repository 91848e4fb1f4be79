"""A YAML or JSON config is data: it runs no code, and a small one cannot stand for a huge one."""

import json
import os
import sys

import pytest

from tests.capped import capped
from zerotrain.config import trust
from zerotrain.config.build import build, locate
from zerotrain.config.builtins import BUILTINS
from zerotrain.config.read.resolving import parse_overrides
from zerotrain.errors import InputError
from zerotrain.integrations.mmengine.portable import pack, unpack
from zerotrain.utils.sizes import parse_size

OWN = """
import functools, os
from subprocess import call
from torch import nn

class Net(nn.Linear):
    @classmethod
    def small(cls):
        return cls(1, 1)

wide = functools.partial(Net, 9, 1)

@functools.cache
def numbers():
    return [1]
"""


def tenfold(first, line):
    return "\n".join([first, *(line.format(i, ", ".join([f"*a{i - 1}"] * 10)) for i in range(1, 10))])


def chain(count, text):
    return {f"c{i}.yaml": text.replace("NEXT", f"c{i + 1}.yaml") for i in range(count)} | {f"c{count}.yaml": "{}"}


BORROWS = "_base_: NEXT\nx: [" + ", ".join(["{{_base_.x}}"] * 10) + "]"
DOUBLES = "a0 = [1]\n" + "".join(f"a{i + 1} = [a{i}, a{i}]\n" for i in range(50))
PAST_THE_LIMITS = {
    "aliases": ({"c0.yaml": tenfold("a0: &a0 [1]", "a{0}: &a{0} [{1}]")}, "more than 100,000 values"),
    "merge keys": ({"c0.yaml": tenfold("a0: &a0 {x: 1}", "a{0}: &a{0} {{<<: [{1}]}}")}, "more than 100,000 values"),
    "long text": ({"c0.yaml": f"a: &a {'x' * 10**5}\nb: [{'*a, ' * 10**4}]"}, "more than 100,000 values"),
    "own alias": ({"c0.yaml": "a: &a [*a]"}, r"line 1: the alias \*a"),
    "deep YAML": ({"c0.yaml": "a: " + "[" * 10**6}, "nested more than 64|nesting depth"),
    "deep blocks": ({"c0.yaml": "- " * 10**5}, "nested more than 64"),
    "deep aliases": ({"c0.yaml": "- &a0 1\n" + "".join(f"- &a{i + 1} [*a{i}]\n" for i in range(99))}, "nested"),
    "deep JSON": ({"c0.json": "[" * 10**6}, "nested more than 64"),
    "deep bases": (chain(9, f"_base_: NEXT\nx: {'[' * 9}{{{{_base_.x}}}}{']' * 9}") | {"c9.yaml": "x: 1"}, "nested"),
    "large": ({"c0.yaml": "#" * 5 * 2**20}, "the limit for a YAML config is 4 MiB"),
    "chain": (chain(40, "_base_: NEXT"), "32 bases"),
    "diamonds": (chain(30, "_base_: [NEXT, NEXT]"), "256 files"),
    "borrowed": (chain(9, BORROWS) | {"c9.yaml": "x: 1"}, "more than 100,000 values"),
    "names": ({"c0.yaml": "_base_: b.py", "b.py": DOUBLES}, "more than 100,000 values"),
    "variable": ({"c0.json": json.dumps("{{$LONG:}}" * 10**4)}, "the limit for a config with its bases is 64 MiB"),
    "hexadecimal": ({"c0.yaml": "a: 0x" + "f" * 10**6}, "300 digits"),
    "base 60": ({"c0.yaml": "a: !!int " + "1:" * 10**6 + "1"}, "300 digits"),
    "whole number": ({"c0.json": '{"a": ' + "9" * 400 + "}"}, "300 digits"),
}


@pytest.mark.parametrize("case", PAST_THE_LIMITS)
def test_a_config_past_a_limit_is_refused_by_name(read, tmp_path, monkeypatch, case):
    monkeypatch.setenv("LONG", "x" * 10**5)
    files, message = PAST_THE_LIMITS[case]
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"Cannot read the config {tmp_path}.*({message})"):
        capped(read, *next(iter(files.items())))


def test_a_base_that_never_ends_is_refused(read, tmp_path):
    os.mkfifo(tmp_path / "pipe.yaml")
    with pytest.raises(InputError, match="not a plain file"):
        capped(read, "a.yaml", "_base_: pipe.yaml")


def test_deep_brackets_on_the_command_line_are_refused():
    with pytest.raises(InputError, match="more than 64 levels"):
        parse_overrides(["a=" + "[" * 2000 + "]" * 2000])


def test_aliases_of_a_usual_size_are_read(read):
    names = [f"class {i}" for i in range(1203)]
    values = read("a.yaml", f"model: {{classes: &names {names}}}\nhooks: [{'{classes: *names}, ' * 9}]")
    assert values["hooks"] == [{"classes": names}] * 9


@pytest.mark.parametrize("tag", ["object/apply:os.mkdir [MARK]", "name:os.mkdir ''", "module:antigravity ''"])
def test_a_python_tag_is_refused_even_in_a_base(read, tmp_path, tag):
    message = r"a\.yaml: line 2: the tag !!python/\S+ is not plain data"
    with pytest.raises(InputError, match=message):
        read("a.yaml", f"\nmodel: !!python/{tag}".replace("MARK", str(tmp_path / "mark")))
    with pytest.raises(InputError, match=message):
        read("child.py", "_base_ = 'a.yaml'")
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    "code",
    [
        "open(MARK, 'w')",
        "_base_ = open(MARK, 'w').name",
        "dict = open\nx = dict(MARK, 'w')",
        "x = {{$UNSET:open(MARK,'w')}}",
        "_base_ = 'lower.py'",
    ],
)
def test_a_data_config_runs_no_code_through_its_base(read, tmp_path, monkeypatch, code):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lower.py").write_text("open('mark', 'w')")
    (tmp_path / "b.py").write_text(code.replace("MARK", "'mark'"))
    for name in ("a.yaml", "a.json"):
        with pytest.raises(InputError, match=r"\.py: (line 1 is code|NameError)"):
            read(name, '{"_base_": "b.py"}')
    assert not (tmp_path / "mark").exists()


def test_a_data_config_builds_on_plain_python_and_on_shipped_configs(read, tmp_path, request):
    (tmp_path / "b.py").write_text('"""Mine."""\nsize = (-1, 2)\nmodel = dict(type="a:b", size=size)')
    assert read("a.yaml", "_base_: b.py\nmodel: {x: 1}") == dict(model=dict(type="a:b", size=(-1, 2), x=1))
    shipped = request.config.rootpath / "configs/3dssd/kitti.py"
    assert read("a.yaml", f"_base_: {shipped}") == read("a.py", f"_base_ = '{shipped}'")


@pytest.fixture
def own(tmp_path, monkeypatch):
    (tmp_path / "own_code.py").write_text(OWN)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("own_code", None)


@pytest.mark.parametrize(
    "name",
    [
        *("os:system", "builtins:exec", "subprocess:Popen", "this:s", "types:FunctionType", "torch:os.system"),
        *("torch:load", "torch.hub:load", "torch.utils.collect_env:run", "numpy:memmap", "yaml:unsafe_load"),
        *("mmengine:Config.fromfile", "zerotrain.cli:main", "zerotrain.config.read.files:read_config"),
        *("own_code:call", "own_code:os.remove", "own_code:wide.func.__init__.__globals__.clear"),
    ],
)
def test_a_type_that_is_no_part_of_a_training_is_refused(own, name):
    with pytest.raises(InputError, match=f'model.type="{name}" is not your own code'):
        locate(name, "model")
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "name",
    [
        *("own_code:Net", "own_code:Net.small", "own_code:wide", "own_code:numbers", "math:cos", "torch.nn:Linear"),
        *("torch.optim:NAdam", "torch.optim.lr_scheduler:ReduceLROnPlateau", "torch.utils.data:TensorDataset"),
        *("torch.utils.data:RandomSampler", "zerotrain.recipes.gpt:GPT", BUILTINS["weighted"]),
    ],
)
def test_own_code_and_a_librarys_parts_can_be_named(own, name):
    assert callable(locate(name, "model"))


def test_an_installed_package_is_the_users_own_if_it_was_written_for_zerotrain_or_is_trusted(tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    for name, needs in dict(for_us="zerotrain>=0.1", for_others="numpy").items():
        (site / f"{name}-1.dist-info").mkdir(parents=True)
        (site / f"{name}-1.dist-info/METADATA").write_text(f"Name: {name}\nRequires-Dist: {needs}\n")
        (site / f"{name}-1.dist-info/top_level.txt").write_text(name)
        (site / f"{name}.py").write_text("def make():\n    return 1")
    monkeypatch.setattr(sys, "path", [str(site)])
    assert build(dict(type="for_us:make"), "model") == 1
    with pytest.raises(InputError, match="set ZEROTRAIN_TRUST=for_others"):
        build(dict(type="for_others:make"), "model")
    monkeypatch.setenv("ZEROTRAIN_TRUST", "timm,for_others")
    assert build(dict(type="for_others:make"), "model") == 1


def test_python_and_the_command_line_may_name_what_a_data_config_may_not(read, monkeypatch):
    monkeypatch.setattr(trust, "_vouched", set())
    read("a.yaml", "model: {type: 'textwrap:dedent', text: ' a'}")
    inherited = read("b.py", "_base_ = 'a.yaml'\nhooks = [dict(type='textwrap:indent', text='a', prefix='>')]")
    assert build(inherited["hooks"][0], "hooks[0]") == ">a"
    with pytest.raises(InputError, match="a YAML or JSON config may not call it"):
        build(inherited["model"], "model")
    parse_overrides(["model.type=textwrap:dedent"])
    assert build(inherited["model"], "model") == "a"

    parts = read("c.py", "import shlex\nmodel = dict(a=dict(type=shlex.quote), b=dict(type='shlex.join'))")
    assert unpack(pack(parts)) == parts


@pytest.mark.parametrize("kind", ["os.system", "mmengine.load", {"_import_": "os:system"}])
def test_mmengines_registries_are_held_to_the_same_line(kind):
    for spec in ({"type": kind}, {"_items_": [["type", kind]]}):
        with pytest.raises(InputError, match="is not your own code"):
            unpack({"type": "Net", "parts": [spec]})
    for name in ("mmengine.dataset.DefaultSampler", "mmengine.dataset.utils.pseudo_collate", "absent.Net", "Net"):
        assert unpack({"type": name}).type == name


def test_a_size_too_large_for_a_float_is_refused():
    with pytest.raises(InputError, match=r"engine\.memory must be a size"):
        parse_size("9" * 400, "engine.memory")
