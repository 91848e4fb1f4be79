"""The files of a text folder are all read, or named."""

import bz2
import functools
import gzip
import lzma
import os
import shutil

import pytest

from tests.capped import capped
from zerotrain.errors import InputError
from zerotrain.inputs.text_files import pieces_of_text, text_files
from zerotrain.recipes.gpt import TextFile

TEXT = "to be, or not to bé\n" * 50
APPLE_DOUBLE = b"\0\5\x16\7\0\2\0\0Mac OS X        \0\2\0\0\0\t\0\0\x0e\xb0"


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ZEROTRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))


def test_a_folders_files_are_read_in_any_letter_case_and_the_others_are_named(tmp_path, caplog):
    for name in ("a.txt", "B.TXT", "c.Txt.GZ", "notes.md", "._a.txt", ".DS_Store"):
        (tmp_path / name).write_text(TEXT)
    (tmp_path / "more.txt").mkdir()
    assert [file.name for file in text_files(tmp_path)] == ["B.TXT", "a.txt", "c.Txt.GZ"]
    assert caplog.messages == [f"Only the .txt files in {tmp_path} itself are read, and not more.txt/, notes.md."]


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
def test_a_compressed_file_gives_its_text_whatever_its_name(tmp_path, library):
    file = tmp_path / "corpus.TXT"
    file.write_bytes(library.compress(TEXT.encode()))
    (tmp_path / "._corpus.TXT").write_bytes(APPLE_DOUBLE)
    assert "".join(pieces_of_text(file, 100)) == TEXT
    assert bytes(TextFile(str(tmp_path), length=30)[0].tolist()) == TEXT.encode()[:31]
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"corpus\.TXT cannot be read"):
        TextFile(str(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_wide_text_is_not_learned_as_bytes(tmp_path, encoding, pack):
    (tmp_path / "a.txt").write_bytes(pack(TEXT.encode(encoding)))
    with pytest.raises(InputError, match=r"a\.txt is not UTF-8 text"):
        TextFile(str(tmp_path))


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_is_refused(tmp_path, kind):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/a.txt").write_text(TEXT)
    with pytest.raises(InputError, match="file, and not text"):
        TextFile(shutil.make_archive(tmp_path / "corpus", kind, tmp_path / "texts"))


def test_prompts_whose_results_would_have_one_name_are_refused(tmp_path):
    (tmp_path / "a.txt").write_text("one")
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"two"))
    with pytest.raises(InputError, match=r"would both give a\.continued\.txt"):
        TextFile.for_inputs(tmp_path)


@pytest.mark.parametrize(("name", "line"), [("talks.JSONL", "[1]"), ("talks.txt", '{"messages": []}')])
def test_json_records_are_not_taken_for_text(tmp_path, name, line):
    (tmp_path / name).write_text(f"{line}\n" * 9)
    with pytest.raises(InputError, match="holds JSON records"):
        tokenised_text(tmp_path / name)()


def tokenised_text(root):
    pytest.importorskip("transformers")
    from zerotrain.integrations.huggingface import TokenisedText

    return functools.partial(TokenisedText, str(root), "no tokenizer is needed")


@pytest.mark.parametrize("value", ['"' + "long " * 2**19 + '"', "[" * 10**5 + "]" * 10**5], ids=["long", "deep"])
def test_a_record_that_is_too_large_to_parse_is_not_taken_for_text(tmp_path, value):
    (tmp_path / "a.txt").write_text(f'{{"id": 1, "text": {value}}}\n')
    with pytest.raises(InputError, match=r"a\.txt holds JSON records"):
        capped(tokenised_text(tmp_path))


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
def test_a_compression_bomb_is_refused_before_it_is_stored(tmp_path, library):
    # A GiB on one line. All three formats allow one stream after another.
    (tmp_path / "a.txt").write_bytes(library.compress(b"a" * 2**20) * 2**10)
    with pytest.raises(InputError, match=r"a\.txt expands from"):
        capped(TextFile, str(tmp_path), mib=128)
    with pytest.raises(InputError, match=r"a\.txt is over 1 MiB"):
        capped(TextFile.for_inputs, tmp_path, mib=128)


def test_many_small_bombs_are_refused_before_any_is_tokenised(tmp_path, monkeypatch):
    read = tokenised_text(tmp_path)
    tokenizer = pytest.importorskip("transformers").ByT5Tokenizer()
    monkeypatch.setattr("zerotrain.integrations.huggingface.text.load_tokenizer", lambda _: tokenizer)
    bomb = gzip.compress(b"a " * 2**19)
    for number in range(100):
        (tmp_path / f"{number:02}.txt.gz").write_bytes(bomb)
    with pytest.raises(InputError, match=r"64\.txt\.gz, with the other compressed files of its folder, expands"):
        capped(read)


@pytest.mark.parametrize("target", ["pipe", "/dev/zero"])
def test_a_link_to_a_pipe_or_a_device_is_never_opened(tmp_path, target):
    os.mkfifo(tmp_path / "pipe")
    link = tmp_path / "a.txt"
    link.symlink_to(target)
    for root in (tmp_path, link):
        with pytest.raises(InputError, match="must be a text file"):
            capped(TextFile, str(root))
        with pytest.raises(InputError, match=r"holds no \.txt file"):
            capped(TextFile.for_inputs, root)
