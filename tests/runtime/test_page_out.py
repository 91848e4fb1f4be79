"""Pages of a mapped file are given back, and nothing else is."""

from pathlib import Path

import psutil
import pytest
import torch

from zerotrain.utils.malloc import page_out

COUNT = 2**20


@pytest.fixture
def path(tmp_path):
    """Just written, as after a download, so the disk does not have it yet."""
    torch.arange(COUNT, dtype=torch.int32).numpy().tofile(tmp_path / "values")
    return str(tmp_path / "values")


def mapped(path):
    values = torch.from_file(path, size=COUNT, dtype=torch.int32)
    assert values.sum() == COUNT * (COUNT - 1) // 2
    return values


def resident_bytes(path):
    return sum(mapping.rss for mapping in psutil.Process().memory_maps() if mapping.path == path)


@pytest.mark.skipif(not Path("/proc/self/pagemap").exists(), reason="this kernel has no page map")
def test_a_new_file_that_is_mapped_twice_leaves_one_mapping(path):
    ours = mapped(path)
    theirs = mapped(path)
    assert resident_bytes(path) == 2 * ours.nbytes
    page_out(ours.data_ptr(), ours.nbytes)
    assert resident_bytes(path) == ours.nbytes
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("place", [0, COUNT // 2, COUNT - 1])
def test_a_write_stays_even_beside_the_range(path, place):
    values = mapped(path)
    values[place] = -1
    inner = values[1:-1]
    page_out(inner.data_ptr(), inner.nbytes)
    assert values[place] == -1


def test_memory_of_no_file_stays():
    values = torch.arange(COUNT)
    page_out(values.data_ptr(), values.nbytes)
    assert torch.equal(values, torch.arange(COUNT))
