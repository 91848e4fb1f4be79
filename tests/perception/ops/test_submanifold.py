import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zerotrain.perception.ops.submanifold import SubmanifoldConv3d, find_neighbours, submanifold_conv3d


def random_problem(shape, occupancy, size, seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    cells = (torch.rand(shape) < occupancy).nonzero()
    features = torch.randn(len(cells), 3, dtype=dtype, requires_grad=True)
    return cells, features, torch.randn(size, size, size, 3, 2, dtype=dtype, requires_grad=True)


def dense(features, weight, cells, shape):
    volume = features.new_zeros(*shape, features.shape[1]).index_put(tuple(cells.T), features)
    output = torch.conv3d(volume.movedim(-1, 1), weight.permute(4, 3, 0, 1, 2), padding=len(weight) // 2)
    return output.movedim(1, -1)[tuple(cells.T)]


def with_gradients(output, *inputs):
    upstream = torch.arange(output.numel(), dtype=torch.float64).sin().view(output.shape)
    return [output, *torch.autograd.grad(output, inputs, upstream.to(output))]


def assert_matches_dense(shape, occupancy, size, seed=0, device="cpu"):
    cells, features, weight = random_problem(shape, occupancy, size, seed)
    neighbours = find_neighbours(cells.to(device) - 3, size)
    actual = with_gradients(submanifold_conv3d(features.to(device), weight.to(device), neighbours), features, weight)
    expected = with_gradients(dense(features, weight, cells, shape), features, weight)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-11, check_device=False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("occupancy", [0, 0.01, 0.2, 1])
def test_9x9x9_matches_dense_conv3d_in_output_and_gradients(occupancy, device):
    assert_matches_dense((2, 11, 10, 9), occupancy, 9, device=device)


@given(st.tuples(*[st.integers(1, 5)] * 4), st.floats(0, 1), st.sampled_from([1, 3, 5, 9]), st.integers(0, 99))
def test_any_small_volume_matches_dense_conv3d(shape, occupancy, size, seed):
    assert_matches_dense(shape, occupancy, size, seed)


def test_a_tile_at_a_time_gives_the_same(monkeypatch):
    monkeypatch.setattr("zerotrain.tensors.chunks.CPU_CHUNK", 1)
    assert_matches_dense((1, 6, 6, 6), 0.3, 3)


@pytest.mark.parametrize("half_weights", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
def test_autocast_stays_within_a_few_roundings(dtype, tolerance, half_weights):
    cells, features, weight = random_problem((1, 9, 9, 9), 0.5, 9, dtype=torch.float32)
    neighbours = find_neighbours(cells, 9)
    expected = with_gradients(submanifold_conv3d(features, weight, neighbours), features, weight)
    with torch.autocast("cpu", dtype):
        output = submanifold_conv3d(features, weight.to(dtype) if half_weights else weight, neighbours)
    assert output.dtype == dtype
    for actual, exact in zip(with_gradients(output, features, weight), expected, strict=True):
        assert (actual.float() - exact).norm() < tolerance * exact.norm()


def test_the_work_follows_the_occupied_voxels_and_not_the_grid():
    patch = random_problem((1, 24, 24, 6), 0.3, 9)[0]
    pairs = int(((patch[:, None] - patch).abs().amax(-1) <= 4).sum() - len(patch)) // 2
    for copies, spacing in [(1, 0), (4, 30), (4, 10**6)]:
        cells = torch.cat([patch + copy * torch.tensor([0, spacing, spacing, 0]) for copy in range(copies)])
        neighbours = find_neighbours(cells, 9)
        assert (neighbours.earlier < len(cells)).sum() == copies * pairs
        assert neighbours.earlier.numel() < 1.25 * copies * pairs


def test_backward_keeps_only_the_input_and_the_weight():
    cells, features, _ = random_problem((1, 9, 9, 9), 0.5, 9, dtype=torch.float32)
    conv = SubmanifoldConv3d(3, 2, 9)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        conv(features, find_neighbours(cells, 9))
    assert saved == [features.data_ptr(), conv.weight.data_ptr()]


def test_misuse_is_refused():
    cells, features, weight = random_problem((1, 3, 3, 3), 0.5, 3)
    with pytest.raises(ValueError, match="odd"):
        find_neighbours(cells, 4)
    with pytest.raises(ValueError, match="distinct and sorted"):
        find_neighbours(cells.flip(0), 3)
    with pytest.raises(ValueError, match="kernel size 5"):
        submanifold_conv3d(features, weight, find_neighbours(cells, 5))
