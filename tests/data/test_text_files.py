"""The files of a text folder are all read, or named."""

import bz2
import gzip
import lzma
import shutil

import pytest

from zerotrain.errors import InputError
from zerotrain.recipes.gpt import TextFile
from zerotrain.text_files import pieces_of_text, text_files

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
    pytest.importorskip("transformers")
    from zerotrain.integrations.huggingface import TokenisedText

    (tmp_path / name).write_text(f"{line}\n" * 9)
    with pytest.raises(InputError, match="holds JSON records"):
        TokenisedText(str(tmp_path / name), "no tokenizer is needed")
