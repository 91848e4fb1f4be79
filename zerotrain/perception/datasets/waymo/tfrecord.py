"""Random access to uncompressed TFRecord files: u64 length, its checksum, the payload, its checksum."""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from zerotrain.errors import InputError, require
from zerotrain.perception.limits import WAYMO_RECORD
from zerotrain.utils.cache import built_once, stamps

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")
INDEX_ENTRY = struct.Struct("<IQ")  # file number, offset
GZIP_MAGIC = b"\x1f\x8b\x08"


def masked_checksum(data: bytes) -> int:
    """CRC32C, rotated and shifted as the format stores it."""
    crc = require("google_crc32c", "waymo").value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def read_record(path: Path, offset: int) -> bytes:
    """The payload of the record at `offset`, with both checksums verified."""
    with _opened(path) as file:
        length = _read_length(file, path, offset)
        payload = file.read(length)
        footer = file.read(FOOTER.size)
    if FOOTER.pack(masked_checksum(payload)) != footer:
        raise _damaged(path, offset, "has a bad checksum")
    return payload


def record_offsets(path: Path) -> Iterator[int]:
    """Where each record starts. Only the headers are read."""
    with _opened(path) as file:
        size = os.fstat(file.fileno()).st_size
        offset = 0
        # An empty file is what a failed download leaves, so it counts as a cut first record.
        while offset < size or offset == 0:
            length = _read_length(file, path, offset)
            yield offset
            offset += HEADER.size + length + FOOTER.size


class RecordIndex:
    """The place of every record in some files. It is built once, into the cache folder, and stays on disk."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = list(files)
        self.path = built_once("tfrecord", (len(self.files), stamps(self.files)), ".index", self._build)
        self.count = self.path.stat().st_size // INDEX_ENTRY.size

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Path, int]:
        position = range(self.count)[index]
        with self.path.open("rb") as file:
            file.seek(position * INDEX_ENTRY.size)
            number, offset = INDEX_ENTRY.unpack(file.read(INDEX_ENTRY.size))
        return self.files[number], offset

    def _build(self, index_path: Path) -> None:
        with index_path.open("wb") as index, tqdm(self.files, desc="Indexing shards", unit="shard") as files:
            for number, path in enumerate(files):
                index.writelines(INDEX_ENTRY.pack(number, offset) for offset in record_offsets(path))


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        # Opening a pipe would wait for a writer.
        if path.is_fifo():
            raise InputError(f"{path} is a pipe, which allows no random access. Save the shard as a file.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Restore it, or download it again.") from None


def _read_length(file: BinaryIO, path: Path, offset: int) -> int:
    """Check the header at `offset` and that the whole record is there. Leaves the file at the payload."""
    file.seek(offset)
    header = file.read(HEADER.size)
    if len(header) < HEADER.size:
        raise _damaged(path, offset, f"is cut short: its header has {len(header)} of {HEADER.size} bytes")
    length, checksum = HEADER.unpack(header)
    if checksum != masked_checksum(header[:8]):
        if offset == 0 and header.startswith(GZIP_MAGIC):
            raise InputError(f"{path} is compressed with gzip, which allows no random access. Unpack it with gunzip.")
        raise _damaged(path, offset, "has a bad checksum in its header")
    missing = offset + HEADER.size + length + FOOTER.size - os.fstat(file.fileno()).st_size
    if missing > 0:
        raise _damaged(path, offset, f"is cut short by {missing} bytes")
    WAYMO_RECORD.check(length, f"{path}: the record at offset {offset}")
    return length


def _damaged(path: Path, offset: int, fault: str) -> InputError:
    return InputError(
        f"{path}: the record at offset {offset} {fault}. Expected a whole, uncompressed TFRecord file. "
        "Download this shard again, or move it out of the folder."
    )
