"""The file that offloaded tensors lie in."""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.launch import OFFLOAD_PATH, offload_descriptors
from tests.simulated_gpu.support import needs_simulator, simulated
from zerotrain.errors import InputError, TrainingError
from zerotrain.runtime.disk import pinned_ring
from zerotrain.runtime.disk.extents import Extent, FreeExtents
from zerotrain.runtime.disk.offload_file import OffloadFile
from zerotrain.runtime.disk.read_ahead import ReadAhead

MIB = 2**20


@pytest.fixture
def file():
    return OffloadFile(OFFLOAD_PATH, rank=3)


@given(st.lists(st.integers(-5, 20).filter(bool), max_size=60))
def test_extents_never_overlap_and_merge_again(requests):
    """A negative request gives one back. The oracle is a mark for each byte."""
    free, taken, used = FreeExtents(), [], [False] * 100
    free.give_back(Extent(0, 100))
    for request in requests:
        if request < 0 and taken:
            extent = taken.pop(request % len(taken))
            used[extent.start : extent.stop] = [False] * extent.length
            free.give_back(extent)
        elif request > 0:
            lowest = next((i for i in range(101 - request) if not any(used[i : i + request])), None)
            extent = free.take(request)
            assert extent == (None if lowest is None else (lowest, request))
            if extent:
                used[extent.start : extent.stop] = [True] * request
                taken.append(extent)
    for extent in taken:
        free.give_back(extent)
    assert free.take(100) == (0, 100)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.int8])
def test_values_come_back_with_their_layout(file, dtype):
    whole = (torch.randn(3, 5, 7, 11) * 9).to(dtype)
    for values in (whole, whole.contiguous(memory_format=torch.channels_last), whole.mT, whole[:0], whole[1, 2, 3, 4]):
        home = file.copy(values)
        for found in (home, file.fetch(home), file.read(home)):
            assert torch.equal(found, values) and found.stride() == values.stride()
    assert torch.equal(file.fetch(file.copy(whole[:, ::2])), whole[:, ::2])


def test_the_mapping_and_the_copies_agree(file):
    home = file.copy(torch.zeros(5000))
    home[10:20] = 1
    file.release_pages()
    file.write(home[4000:], torch.full((1000,), 2, dtype=torch.float16))
    with file.at_hand([home]):
        assert not file.holds(home)
        home += 1
    assert file.holds(home) and float(home.sum()) == float(file.read(home).sum()) == 7010


def test_claimed_space_is_on_the_disk_and_serves_in_any_order(file):
    before = set(offload_descriptors())
    sizes = [3 * MIB, 5, MIB + 1, 2 * MIB]
    holes = [file.empty(MIB, torch.uint8) for _ in range(6)]
    del holes[::2]
    file.claim(sizes)
    claimed = file.size
    assert max(os.fstat(descriptor).st_blocks * 512 for descriptor in before) >= claimed
    for order in (sizes, sizes[::-1]):
        tensors = [file.empty(size, torch.uint8) for size in order]
        assert file.size == claimed
        del tensors


def test_a_claim_past_the_free_space_is_refused_and_takes_nothing(file):
    with pytest.raises(InputError, match=r"rank 3 cannot claim .* \(No space left on device\)"):
        file.claim([2**50])
    assert file.size == 0


def test_the_file_has_no_name_and_goes_with_its_last_tensor():
    gc.collect()
    before = offload_descriptors()
    home = OffloadFile(OFFLOAD_PATH, 0).copy(torch.ones(9))
    gc.collect()
    assert len(offload_descriptors()) == len(before) + 1 and home.sum() == 9
    assert not list(Path(OFFLOAD_PATH).iterdir())
    del home
    gc.collect()
    assert offload_descriptors() == before


def test_a_file_that_is_cut_short_is_an_error_that_names_the_rank():
    before = set(offload_descriptors())
    file = OffloadFile(OFFLOAD_PATH, rank=3)
    home = file.copy(torch.ones(9000))
    (descriptor,) = set(offload_descriptors()) - before
    os.ftruncate(descriptor, 5000)
    with pytest.raises(TrainingError, match=r"rank 3 cannot read from its file .*cut short"):
        file.fetch(home)
    with pytest.raises(TrainingError, match="cut short"):
        file.read(home[:10])


def test_a_folder_that_cannot_serve_is_refused(tmp_path):
    (tmp_path / "link").symlink_to("/dev/shm")
    for path in ("/dev/shm/not made", tmp_path / "link"):
        with pytest.raises(InputError, match=r"lies in memory \(tmpfs"):
            OffloadFile(str(path), 0)
    assert not Path("/dev/shm/not made").exists()
    with pytest.raises(InputError, match="is no path"):
        OffloadFile("~nobody_of_this_name/scratch", 0)
    with pytest.raises(InputError, match="no file can be made in"):
        OffloadFile(f"{__file__}/below a file", 0)


def test_each_read_of_a_repeated_step_is_warmed_before_it_comes():
    warmed = []
    ahead = ReadAhead(warmed.extend)
    forward = [Extent(i * 20 * MIB, 20 * MIB) for i in range(30)]
    step = forward + forward[::-1]

    def run(kind, reads):
        """How many extents the thread had been given at each read."""
        warmed.clear()
        ahead.begin(kind)
        given = []
        for extent in reads:
            ahead._thread.submit(int).result()
            given.append(len(warmed))
            ahead.note(extent)
        ahead._thread.submit(int).result()
        return given

    assert not any(run("step", step))
    run("inference", forward[:3])
    leads = [count - done for done, count in enumerate(run("step", step))]
    assert warmed == step and min(leads) >= 1 and max(leads) <= 4
    run("step", [*step[:10], Extent(1, 1), *step[12:]])
    assert warmed[-40:] == step[-40:], "it finds its place again after another branch"


def through_the_ring():
    file = OffloadFile(OFFLOAD_PATH, 0)
    values = torch.randn(pinned_ring.BUFFERS * pinned_ring.BUFFER_BYTES // 3 + 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        home = file.copy(values.cuda() * 2)
    assert file.holds(home) and torch.equal(home, values * 2)
    with file.at_hand([home]):
        assert home.is_cuda
        home /= 2
    assert torch.equal(home, values)


@needs_simulator
@pytest.mark.slow
@pytest.mark.ci
def test_a_tensor_longer_than_the_ring_travels_to_a_simulated_gpu_and_back():
    simulated(1, "-m", __name__)


if __name__ == "__main__":
    sys.exit(through_the_ring())
