"""The one way to read other people's files."""

import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.capped import capped
from zerotrain.errors import InputError
from zerotrain.inputs import untrusted
from zerotrain.inputs.untrusted import KIB, MAX_DEPTH, Limit, inside, parse_json, read_bytes

TRICKY = st.text('[]{}"\\é\n', max_size=8)
VALUES = st.recursive(
    TRICKY | st.integers(), lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=3)
)


def depth_of(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@settings(max_examples=150)
@given(VALUES, st.integers(1, 9), st.booleans())
def test_json_is_refused_exactly_when_its_value_is_too_deep(value, piece, only_ascii):
    for _ in range(MAX_DEPTH - depth_of(value)):
        value = [value]
    with pytest.MonkeyPatch.context() as patch:
        # So that the pieces end within strings and escapes.
        patch.setattr(untrusted, "_PIECE", piece)
        assert parse_json(json.dumps(value, ensure_ascii=only_ascii), "a.json") == value
        with pytest.raises(InputError, match=r"a\.json is nested more than 64"):
            parse_json(json.dumps([value], ensure_ascii=only_ascii), "a.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_deep_json_is_refused_in_any_encoding(encoding):
    assert parse_json('{"é": 1}'.encode(encoding), "a.json") == {"é": 1}
    with pytest.raises(InputError, match="nested"):
        capped(parse_json, ("[" * 10**6).encode(encoding), "a.json")


def test_a_file_over_its_limit_and_a_pipe_are_refused(tmp_path):
    limit = Limit("a note", KIB)
    (tmp_path / "a").write_bytes(bytes(1024))
    assert read_bytes(tmp_path / "a", limit) == bytes(1024)
    (tmp_path / "a").write_bytes(bytes(1025))
    with pytest.raises(InputError, match="a takes 1,025 bytes, and the limit for a note is 1 KiB"):
        read_bytes(tmp_path / "a", limit)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a plain file"):
        capped(read_bytes, tmp_path / "pipe", limit)


@pytest.mark.parametrize("name", ["..", "../b", "a/../../b", "../data2/b", "/b", "a\0", "a" * 256, "\ud800"])
def test_a_name_cannot_leave_its_folder(tmp_path, name):
    with pytest.raises(InputError, match=r"index\.json names .* which (lies outside|no file can)"):
        inside(tmp_path / "data", name, "index.json")


def test_a_link_in_the_folder_is_followed_and_gives_no_way_up(tmp_path):
    (tmp_path / "elsewhere/pictures").mkdir(parents=True)
    (tmp_path / "elsewhere/pictures/a").write_text("linked")
    (tmp_path / "elsewhere/private").write_text("private")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/link").symlink_to(tmp_path / "elsewhere/pictures")
    assert inside(tmp_path / "data", "./link/a", "index.json").read_text() == "linked"
    assert inside(tmp_path / "data/link", str(tmp_path / "elsewhere/pictures/a"), "index.json").read_text() == "linked"
    assert not inside(tmp_path / "data", "link/../private", "index.json").exists()


def test_the_cap_ends_what_takes_too_much():
    with pytest.raises(AssertionError, match="MemoryError"):
        capped(bytearray, 2**30)
    with pytest.raises(AssertionError, match="ended with status -9"):
        capped(sum, range(10**15), seconds=1)
