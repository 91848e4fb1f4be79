"""Reads the rows of JSONL, JSON and Parquet files, each with its place for an error to name."""

import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from zerotrain.errors import InputError, require
from zerotrain.inputs.text_files import open_text, refuse_bombs
from zerotrain.inputs.untrusted import GIB, MIB, Limit, check_depth, check_expansion, parse_json, size_of
from zerotrain.utils.phrases import some

log = logging.getLogger(__name__)

JSON_ROWS = Limit("a JSON file of rows", 2 * GIB)
ROW = Limit("a row of chat data", 16 * MIB)

_NAME = re.compile(r"\.(parquet|(json|jsonl|ndjson)(\.gz|\.bz2|\.xz)?)$", re.IGNORECASE)
_HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)
_PARQUET_MARK = b"PAR1"
_PARQUET_ROWS = 16
_VALUE_START = re.compile(r"[^ \t\n\r,]")


class Row(NamedTuple):
    """`fields` lacks the keys whose value is null. `place` is such as "talks.jsonl, line 3"."""

    fields: dict[str, Any]
    place: str


def row_files(root: str | Path) -> list[Path]:
    """`root` is a file, a folder, or a pattern for the files of one folder, such as "data/train-*"."""
    path = Path(root).expanduser()
    if path.is_file():
        return [path]
    found = sorted(path.glob("[!.]*") if path.is_dir() else path.parent.glob(path.name))
    files = [file for file in found if file.is_file() and _NAME.search(file.name)]
    if not files:
        raise InputError(
            f"{root} must be a .jsonl, .json or .parquet file, or a folder of them. Set it with --data-root."
        )
    if path.is_dir():
        _refuse_mixed_splits(path, files)
    others = [file.name for file in found if file not in files]
    if others:
        log.warning(f"Only the .jsonl, .json and .parquet files of {root} are read, and not {some(others)}.")
    return files


def read_rows(files: Iterable[Path]) -> Iterator[Row]:
    """A file's content tells its format, since JSONL is often saved as .json."""
    for file in files:
        values = _parquet_values(file) if _is_parquet(file) else _json_values(file)
        for value, place in values:
            if not isinstance(value, dict):
                raise InputError(f'{place}: a row must be an object, as in {{"messages": [...]}}, not {brief(value)}.')
            yield Row({key: field for key, field in value.items() if field is not None}, place)


def brief(value: Any) -> str:
    """A value of a row, short enough for an error and with no control characters."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _refuse_mixed_splits(folder: Path, files: list[Path]) -> None:
    held_out = [file.name for file in files if _HELD_OUT_NAME.search(file.name)]
    if 0 < len(held_out) < len(files):
        raise InputError(
            f"{folder} has {some(held_out)} beside other files, and all would be trained on. "
            f'Give root one file, or a pattern such as "{folder / "train*"}".'
        )


def _is_parquet(file: Path) -> bool:
    with file.open("rb") as raw:
        return raw.read(len(_PARQUET_MARK)) == _PARQUET_MARK or file.suffix.lower() == ".parquet"


def _parquet_values(file: Path) -> Iterator[tuple[Any, str]]:
    arrow = require("pyarrow", "huggingface")
    parquet = require("pyarrow.parquet", "huggingface")
    packed = size_of(file)
    numbers = itertools.count(1)
    try:
        with file.open("rb") as raw:
            table = parquet.ParquetFile(raw)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            check_expansion(sum(group.total_byte_size for group in groups), packed, file)
            size = 0
            for batch in table.iter_batches(_PARQUET_ROWS, use_threads=False):
                # The header counts a value that many rows repeat only once.
                size += batch.nbytes
                check_expansion(size, packed, file)
                for value in batch.to_pylist():
                    yield value, f"{file}, row {next(numbers)}"
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{file} cannot be read as Parquet: {error} If it is damaged, fetch it again.") from None


def _json_values(file: Path) -> Iterator[tuple[Any, str]]:
    refuse_bombs([file])
    with open_text(file) as text:
        has_lines = _begins_with_a_row(text)
        text.seek(0)
        yield from _lines(file, text) if has_lines else _document(file, text)


def _begins_with_a_row(text: TextIO) -> bool:
    line = text.readline(ROW.size)
    while line.isspace():
        line = text.readline(ROW.size)
    try:
        first = parse_json(line, "The line")
    except (ValueError, InputError):
        return False
    return isinstance(first, dict) and not _wraps_rows(first)


def _wraps_rows(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("data"), list) and "messages" not in value


def _lines(file: Path, text: TextIO) -> Iterator[tuple[Any, str]]:
    for number, line in enumerate(iter(lambda: text.readline(ROW.size + 1), ""), 1):
        place = f"{file}, line {number}"
        if len(line) > ROW.size:
            raise InputError(f"{place} is longer than {ROW}, which is the limit for {ROW.kind}.")
        if line.isspace():
            continue
        try:
            value = parse_json(line.rstrip(), place)
        except ValueError as error:
            raise _not_json(place, error) from None
        yield value, place


def _document(file: Path, opened: TextIO) -> Iterator[tuple[Any, str]]:
    """A list of rows, a list under "data", or rows one after the other that each take several lines."""
    JSON_ROWS.check(size_of(file), file)
    text = "".join(itertools.islice(iter(lambda: opened.read(MIB), ""), JSON_ROWS.size // MIB + 1))
    JSON_ROWS.check(len(text), file)
    check_depth(text, file)
    line = 1
    counted = 0
    for value, start in _values_from(file, text, 0):
        if _wraps_rows(value):
            yield from ((row, f"{file}, row {number}") for number, row in enumerate(value["data"], 1))
            continue
        rows = _values_from(file, text, start + 1, len(value)) if isinstance(value, list) else [(value, start)]
        for row, position in rows:
            line += text.count("\n", counted, position)
            counted = position
            yield row, f"{file}, line {line}"


def _values_from(file: Path, text: str, position: int, count: int | None = None) -> Iterator[tuple[Any, int]]:
    """The next `count` values or all, each with where it begins, which `json.loads` does not tell."""
    decoder = json.JSONDecoder()
    for _ in itertools.islice(itertools.count(), count):
        found = _VALUE_START.search(text, position)
        if found is None:
            return
        try:
            value, position = decoder.raw_decode(text, found.start())
        except ValueError as error:
            line = getattr(error, "lineno", None) or text.count("\n", 0, found.start()) + 1
            raise _not_json(f"{file}, line {line}", error) from None
        yield value, found.start()


def _not_json(place: str, error: ValueError) -> InputError:
    reason = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    return InputError(f"{place} is not valid JSON ({reason}). Correct the row, or remove it.")
