"""The Point Cloud Library's .pcd files, in each of their three encodings."""

import io
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numba
import numpy as np

from zerotrain.errors import InputError
from zerotrain.perception.datasets.scans import check_unpacked

_ENCODINGS = ("ascii", "binary", "binary_compressed")
_TYPES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
_LONGEST_HEADER = 1 << 16
# The largest of PCL's own descriptors has 1,980 values in a field.
_MOST_VALUES = 1 << 16
_PACKED_SIZES = struct.Struct("<II")
# LZF's longest back reference takes 3 bytes, and stands for 264.
_BEST_RATIO = 88


@dataclass
class _Header:
    names: list[str]
    types: list[np.dtype]
    """One for each field. Its shape is the field's COUNT."""
    points: int
    encoding: str

    @property
    def row(self) -> np.dtype:
        # Padding is called "_" each time that it occurs, so the fields go by their indices.
        return np.dtype([(str(index), kind) for index, kind in enumerate(self.types)])


def read_pcd(path: Path) -> dict[str, np.ndarray]:
    """Each field of the file as a column. Of a field that has several values, this is the first."""
    with path.open("rb") as file:
        header = _checked_header(file, path)
        body = file.read()
    if header.encoding == "binary_compressed":
        columns = _from_packed(body, header, path)
    else:
        if header.encoding == "ascii":
            table = _from_text(body, header, path)
        else:
            table = np.frombuffer(body, header.row, header.points)
        columns = [table[str(index)] for index in range(len(header.types))]
    return {name: column[:, 0] for name, column in zip(header.names, columns, strict=True)}


def check_pcd(path: Path) -> list[str]:
    """The names of the fields. It raises if the header is bad, or promises more points than the file holds."""
    with path.open("rb") as file:
        return _checked_header(file, path).names


def _checked_header(file: BinaryIO, path: Path) -> _Header:
    """Leaves the file at the first byte after the header."""
    header = _read_header(file, path)
    start = file.tell()
    left = path.stat().st_size - start
    needed = header.points * header.row.itemsize
    if header.encoding == "ascii":
        whole = _has_rows(file.read().strip(), header.points, sum(kind.shape[0] for kind in header.types))
    elif header.encoding == "binary":
        whole = left >= needed
    else:
        sizes = file.read(_PACKED_SIZES.size).ljust(_PACKED_SIZES.size, b"\0")
        packed, unpacked = _PACKED_SIZES.unpack(sizes)
        whole = left >= _PACKED_SIZES.size + packed and needed == unpacked <= _BEST_RATIO * packed
    if not whole:
        raise _damaged(path, f"it does not hold the {header.points} points that its header promises")
    file.seek(start)
    return header


def _has_rows(text: bytes, rows: int, values: int) -> bool:
    """Whether there is room for the rows, and the last one is whole. A value takes a digit and a space at least."""
    if text.count(b"\n") + 1 < rows or len(text) + 1 < 2 * rows * values:
        return False
    last = text[text.rfind(b"\n") + 1 :]
    return len(last.split(None, values)) >= values


def _read_header(file: BinaryIO, path: Path) -> _Header:
    entries: dict[str, list[str]] = {}
    while "DATA" not in entries and file.tell() < _LONGEST_HEADER and (line := file.readline(_LONGEST_HEADER)):
        if words := line.decode("utf-8-sig", errors="replace").split():
            entries[words[0].upper()] = words[1:]
    if missing := [key for key in ("FIELDS", "SIZE", "TYPE", "POINTS", "DATA") if not entries.get(key)]:
        raise _damaged(path, f"its header has no line for {missing[0]}")
    names = entries["FIELDS"]
    encoding = entries["DATA"][0].lower()
    if encoding not in _ENCODINGS:
        raise _damaged(path, f"its DATA is {encoding!r}, and not one of {', '.join(_ENCODINGS)}")
    try:
        fields = zip(names, entries["TYPE"], entries["SIZE"], entries.get("COUNT", ["1"] * len(names)), strict=True)
        types = [_field_type(kind, size, count) for _, kind, size, count in fields]
        points = int(np.int64(entries["POINTS"][0]))
    except (ValueError, OverflowError):
        raise _damaged(path, "its lines FIELDS, SIZE, TYPE, COUNT and POINTS do not describe a table") from None
    if points < 1:
        raise InputError(f"The scan {path} holds no points. Remove it, or record it again.")
    check_unpacked(points, sum(kind.itemsize for kind in types), path)
    return _Header(names, types, points, encoding)


def _field_type(kind: str, size: str, count: str) -> np.dtype:
    code = f"{kind.lower()}{int(size)}"
    if code not in _TYPES or not 0 < int(count) <= _MOST_VALUES:
        raise ValueError
    return np.dtype((f"<{code}", (int(count),)))


def _from_text(body: bytes, header: _Header, path: Path) -> np.ndarray:
    # Writers print fields of an integer type with a decimal point too.
    row = np.dtype([(str(index), np.float64, kind.shape) for index, kind in enumerate(header.types)])
    try:
        table = np.loadtxt(io.BytesIO(body.strip()), row, ndmin=1)
    except ValueError as error:
        raise _damaged(path, f"after its header, {str(error).partition(';')[0].rstrip('.')}") from None
    if len(table) != header.points:
        raise _damaged(path, f"it holds {len(table)} points, and its header promises {header.points}")
    return table


def _from_packed(body: bytes, header: _Header, path: Path) -> list[np.ndarray]:
    """This encoding stores one field after the other, where the others store one point after the other."""
    packed, unpacked = _PACKED_SIZES.unpack_from(body)
    values = np.empty(unpacked, dtype=np.uint8)
    if not _unpack_lzf(np.frombuffer(body, np.uint8, packed, _PACKED_SIZES.size), values):
        raise _damaged(path, "its compressed data cannot be unpacked")
    starts = np.cumsum([0, *(header.points * kind.itemsize for kind in header.types)])
    return [np.frombuffer(values, kind, header.points, at) for kind, at in zip(header.types, starts, strict=False)]


@numba.njit(cache=True)
def _unpack_lzf(packed: np.ndarray, out: np.ndarray) -> bool:
    """Whether `packed` fills `out` exactly. It is a series of literal runs and of copies of earlier output."""
    read = 0
    written = 0
    while read < len(packed):
        code = int(packed[read])
        read += 1
        if code < 32:
            length = code + 1
            if read + length > len(packed) or written + length > len(out):
                return False
            for i in range(length):
                out[written + i] = packed[read + i]
            read += length
        else:
            extra = 1 if code >> 5 == 7 else 0
            if read + extra >= len(packed):
                return False
            length = (code >> 5) + 2 + extra * int(packed[read])
            back = (code & 31) * 256 + int(packed[read + extra]) + 1
            read += extra + 1
            if back > written or written + length > len(out):
                return False
            for i in range(written, written + length):
                out[i] = out[i - back]
        written += length
    return written == len(out)


def _damaged(path: Path, problem: str) -> InputError:
    return InputError(f"The scan {path} is not a whole PCD file: {problem}. Copy or export it again.")
