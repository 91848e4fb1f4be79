import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zerotrain.perception.ops.voxels import voxelize


@given(st.lists(st.tuples(*[st.integers(-2, 2)] * 4), max_size=60))
def test_groups_and_means_match_a_dictionary(rows):
    values = torch.arange(2.0 * len(rows)).view(-1, 2) ** 2
    voxels = voxelize(torch.tensor(rows, dtype=torch.long).view(-1, 4))
    assert [tuple(cell) for cell in voxels.cells.tolist()] == sorted(set(rows))
    assert [tuple(cell) for cell in voxels.broadcast(voxels.cells).tolist()] == rows
    for cell, mean in zip(voxels.cells.tolist(), voxels.mean(values), strict=True):
        members = [index for index, row in enumerate(rows) if list(row) == cell]
        torch.testing.assert_close(mean, values[members].mean(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_crowded_voxel_keeps_its_mean_and_gradient_in_half_precision(dtype):
    voxels = voxelize(torch.zeros(4096, 4, dtype=torch.long))
    assert voxels.mean(torch.full((4096, 1), 32, dtype=dtype)).item() == 32
    value = torch.ones(1, 1, dtype=dtype, requires_grad=True)
    voxels.broadcast(value).sum().backward()
    assert value.grad.item() == 4096


def test_cells_too_far_apart_for_a_key_are_refused():
    with pytest.raises(ValueError, match="64-bit key"):
        voxelize(torch.tensor([[0, 0, 0], [2**21, 2**21, 2**21]]))
