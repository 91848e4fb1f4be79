"""The benchmarks name some of the package in strings, which no import and no type check follows."""

from benchmarks.memory.largest import SEARCHES
from benchmarks.speed.guards import GUARDS
from tests.launch import REPO
from zerotrain.config.build import locate
from zerotrain.config.read.files import read_config


def test_every_guard_that_is_timed_exists():
    missing = [
        f"{owner.__name__}.{name}" for owner, names in GUARDS.items() for name in names if not hasattr(owner, name)
    ]
    assert not missing


def test_the_plain_model_is_found():
    assert callable(locate(SEARCHES["3dssd"].trainers["the plain model"].keys["model.type"], "model"))


def test_the_large_config_finds_its_base():
    assert read_config(REPO / "benchmarks/perception/lsk3dnet_240m.py")["model"]["type"] == "lsk3dnet"
