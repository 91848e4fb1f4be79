"""Finds the text files of a folder, and opens them as UTF-8, whether or not they are compressed."""

import bz2
import codecs
import contextlib
import gzip
import io
import logging
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import MIB, check_expansion, size_of
from zerotrain.utils.phrases import some

log = logging.getLogger(__name__)

PIECE_CHARACTERS = 2**20

_ENDINGS = (".txt", ".txt.gz", ".txt.bz2", ".txt.xz")
_COMPRESSIONS: dict[tuple[bytes, ...], Callable[..., Any]] = {
    (b"\x1f\x8b\x08",): gzip.open,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\0",): lzma.open,
}
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_ARCHIVES = {b"PK\3\4": "a zip", b"\x28\xb5\x2f\xfd": "a zstd", b"7z\xbc\xaf": "a 7z", b"PAR1": "a Parquet"}
_TAR_MARK = slice(257, 262)
_HEAD_BYTES = 512


def text_files(root: Path) -> list[Path]:
    """The file, or the folder's text files. It names all else that the folder has, except what is hidden."""
    if not root.is_dir():
        return [root] if root.is_file() else []
    files = []
    others = []
    for path in sorted(root.glob("[!.]*")):
        if path.is_file() and path.name.lower().endswith(_ENDINGS):
            files.append(path)
        else:
            others.append(f"{path.name}/" if path.is_dir() else path.name)
    if others:
        log.warning(f"Only the .txt files in {root} itself are read, and not {some(others)}.")
    return files


def text_name(file: Path) -> str:
    """Its name without the endings that say what kind of file it is."""
    for ending in _ENDINGS:
        if file.name.lower().endswith(ending):
            return file.name[: -len(ending)]
    return file.stem


def is_compressed(file: Path) -> bool:
    """It refuses an archive, and text in a wider encoding than UTF-8. Any other bytes may be what is meant."""
    with file.open("rb") as raw:
        head = raw.read(_HEAD_BYTES)
    if _opener(head) is not open:
        return True
    _check_head(file, head, is_text=file.suffix.lower() == ".txt")
    return False


@contextlib.contextmanager
def open_text(file: Path) -> Iterator[TextIO]:
    """Any fault in reading it is an error that names the file."""
    try:
        with file.open("rb") as raw:
            opener = _opener(raw.read(_HEAD_BYTES))
        with opener(file, "rb") as content:
            _check_head(file, content.read(_HEAD_BYTES), is_text=True)
            content.seek(0)
            with io.TextIOWrapper(content, "utf-8-sig") as text:
                yield text
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text ({error.reason}). Convert it, for example with iconv.") from None
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        raise InputError(f"{file} cannot be read: {error}. If it is damaged, fetch it again.") from None


def pieces_of_text(file: Path, characters: int = PIECE_CHARACTERS) -> Iterator[str]:
    """Runs of whole lines, so that a large file never has to fit in memory.

    A run ends with the line that takes it past `characters`. If that line is very long, the run comes in several
    pieces, and only the last of them ends with a line break.
    """
    with open_text(file) as text:
        while piece := text.read(characters) + text.readline(characters // 16):
            yield piece
            while not piece.endswith("\n") and (piece := text.readline(characters)):
                yield piece


def refuse_bombs(files: list[Path]) -> None:
    """Unpacks the compressed ones to nowhere. They share one limit, since many small bombs make a large one."""
    compressed = [file for file in files if is_compressed(file)]
    packed = sum(map(size_of, compressed))
    size = 0
    for file in compressed:
        what = f"{file}, with the other compressed files of its folder," if len(compressed) > 1 else file
        with open_text(file) as text:
            while content := text.buffer.read(MIB):
                size += len(content)
                check_expansion(size, packed, what)


def _opener(head: bytes) -> Callable[..., Any]:
    return next((opener for marks, opener in _COMPRESSIONS.items() if head.startswith(marks)), open)


def _check_head(file: Path, head: bytes, is_text: bool) -> None:
    kinds = [kind for mark, kind in _ARCHIVES.items() if head.startswith(mark)]
    if head[_TAR_MARK] == b"ustar" and 0 in head:
        kinds.append("a tar")
    if kinds:
        raise InputError(f"{file} is {kinds[0]} file, and not text. Unpack its text into .txt files.")
    # With no mark, Latin letters in UTF-16 would pass for UTF-8 with a null after each.
    if head.startswith(_WIDE_MARKS) or (is_text and head.count(0) > len(head) / 4):
        raise InputError(f"{file} is not UTF-8 text, and seems to be UTF-16. Convert it, for example with iconv.")
