import gzip
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.perception.datasets.waymo.records import crc32c, framed, write_shard
from zerotrain.errors import InputError
from zerotrain.perception.datasets.waymo import tfrecord
from zerotrain.perception.datasets.waymo.tfrecord import RecordIndex, read_record, record_offsets

PAYLOADS = [b"first", b"second one"]
SECOND = 16 + len(PAYLOADS[0])


def read_all(*files):
    return [read_record(*place) for place in RecordIndex(files)]


def test_the_writers_checksum_has_the_published_check_value():
    assert crc32c(b"123456789") == 0xE3069283


@given(payloads=st.lists(st.binary(max_size=40), min_size=1, max_size=6))
def test_any_payloads_come_back(tmp_path_factory, payloads):
    path = write_shard(tmp_path_factory.mktemp("shard") / "a", payloads)
    assert [read_record(path, offset) for offset in record_offsets(path)] == payloads


def test_the_index_gives_random_access_over_files_and_pickles(tmp_path):
    files = [write_shard(tmp_path / "a", PAYLOADS), write_shard(tmp_path / "b", [b"third"])]
    index = pickle.loads(pickle.dumps(RecordIndex(files)))
    assert len(index) == 3
    assert [read_record(*index[number]) for number in (2, 0, -2)] == [b"third", b"first", b"second one"]
    with pytest.raises(IndexError):
        index[3]


def test_the_index_is_built_once_with_a_bar_and_outside_the_data(tmp_path, cache, capsys, monkeypatch):
    path = write_shard(tmp_path / "data" / "a", PAYLOADS)
    scans = []
    monkeypatch.setattr(tfrecord, "record_offsets", lambda file: scans.append(file) or record_offsets(file))
    with ThreadPoolExecutor(4) as ranks:
        indexes = list(ranks.map(RecordIndex, [[path]] * 4))
    assert scans == [path]
    assert [len(index) for index in indexes] == [2] * 4
    assert "Indexing shards: 100%" in capsys.readouterr().err
    assert indexes[0].path.is_relative_to(cache)
    assert list(path.parent.iterdir()) == [path]


def test_a_file_written_again_is_indexed_again(tmp_path):
    assert read_all(write_shard(tmp_path / "a", PAYLOADS)) == PAYLOADS
    assert read_all(write_shard(tmp_path / "a", [b"x", b"y", b"z"])) == [b"x", b"y", b"z"]


def test_memory_does_not_grow_with_the_records(tmp_path):
    def peak_bytes(count):
        path = tmp_path / str(count)
        path.write_bytes(framed(b"x" * 100) * count)
        tracemalloc.start()
        try:
            assert read_record(*RecordIndex([path])[count - 1]) == b"x" * 100
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes(1)
    assert peak_bytes(10_000) - peak_bytes(10) < 40_000  # the offsets alone would take 80,000


def test_every_flipped_byte_names_the_file_and_offset(tmp_path):
    whole = b"".join(map(framed, PAYLOADS))
    for place in range(len(whole)):
        path = tmp_path / f"flip{place}"
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        with pytest.raises(InputError, match=f"{path.name}: .* offset {0 if place < SECOND else SECOND} has a bad che"):
            read_all(path)


def test_every_cut_names_the_file_and_offset_each_time(tmp_path):
    whole = b"".join(map(framed, PAYLOADS))
    for size in set(range(len(whole))) - {SECOND}:
        path = tmp_path / f"cut{size}"
        path.write_bytes(whole[:size])
        for _ in range(2):  # the failed build must leave no index behind
            with pytest.raises(InputError, match=f"{path.name}: .* offset {0 if size < SECOND else SECOND} is cut"):
                RecordIndex([path])


def test_a_file_cut_or_removed_during_a_run_is_named(tmp_path):
    path = write_shard(tmp_path / "a", PAYLOADS)
    index = RecordIndex([path])
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(InputError, match=f"offset {SECOND} is cut short by 3 bytes"):
        read_record(*index[1])
    path.unlink()
    with pytest.raises(InputError, match="/a cannot be read"):
        read_record(*index[0])


def test_a_compressed_file_says_so(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress(framed(b"first")))
    with pytest.raises(InputError, match="gunzip"):
        read_all(tmp_path / "a")
