"""The lean layers against their plain forms, in fp64."""

import pytest
import torch
from torch import nn

from tests.perception.layers.plain import as_plain, scramble_norms
from zerotrain.errors import InputError
from zerotrain.perception.layers import (
    NeighbourPool,
    NormedConvolutions,
    SlotPool,
    SparseImage,
    Upsampled,
    Upsampling,
    project_joined,
)
from zerotrain.tensors import chunks


class Neck(nn.Module):
    def __init__(self):
        super().__init__()
        self.ups = nn.ModuleList(Upsampling(3, 2 + f, f) for f in (1, 2, 4))
        self.head = nn.Conv2d(13, 5, 1)

    def forward(self, *images):
        maps = [up(image) for up, image in zip(self.ups, images, strict=True)]
        if isinstance(maps[0], Upsampled):
            return project_joined(maps, self.head.weight.flatten(1), self.head.bias)
        return self.head(torch.cat(maps, 1)).permute(0, 2, 3, 1)


def values(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def neighbour_pool(widths, slots=6, **settings):
    neighbours = torch.randint(40, (2, 9, slots))
    # As ball query does, repeat the first neighbour in the slots that are left over.
    neighbours = torch.where(torch.arange(slots) <= torch.randint(slots, (2, 9, 1)), neighbours, neighbours[..., :1])
    return NeighbourPool(2, widths, **settings), (values(2, 40, 3), values(2, 40, 2), values(2, 9, 3), neighbours)


def sparse(stride, height, width):
    places = torch.stack(torch.unravel_index(torch.randperm(2 * height * width)[:25], (2, height, width)), dim=1)
    return NormedConvolutions(3, (4, 2), stride), (SparseImage(values(25, 3), places, 2, height, width),)


CASES = {
    "pool": lambda: neighbour_pool((4, 5, 7)),
    "pool of one layer": lambda: neighbour_pool((4,), bias=False),
    "pool of four layers": lambda: neighbour_pool((4, 3, 6, 2), momentum=None),
    "pool of one slot": lambda: neighbour_pool((4, 3), slots=1),
    "pool of many slots": lambda: neighbour_pool((4, 3), slots=300),
    "slots": lambda: (SlotPool(3, 5), (values(11, 4, 3),)),
    "convolutions": lambda: (NormedConvolutions(3, (4, 5, 2), 2, momentum=None), (values(2, 3, 7, 6),)),
    "sparse": lambda: sparse(2, 6, 8),
    "sparse and odd": lambda: sparse(2, 7, 5),
    "sparse with stride 1": lambda: sparse(1, 4, 5),
    "neck": lambda: (Neck(), (values(2, 3, 4, 8), values(2, 3, 2, 4), values(2, 3, 1, 2))),
}


def outcome(layer, inputs):
    leaves = [t for t in torch.utils._pytree.tree_leaves(inputs) if torch.is_tensor(t) and t.requires_grad]
    layer(*inputs)
    output = layer(*inputs)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return output, torch.autograd.grad(output, [*leaves, *layer.parameters()], upstream), layer.state_dict()


@pytest.mark.parametrize("mode", ["train", "eval", "first norm frozen", "last norm frozen", "small chunks"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("seed", range(2))
def test_outputs_gradients_and_statistics_equal_the_plain_forms(name, mode, seed, monkeypatch):
    torch.manual_seed(seed)
    layer, inputs = CASES[name]()
    layer = scramble_norms(layer.double()).train(mode != "eval")
    if "frozen" in mode:
        [m for m in layer.modules() if hasattr(m, "running_mean")][0 if "first" in mode else -1].eval()
    if mode == "small chunks":
        monkeypatch.setattr(chunks, "CPU_CHUNK", 40)
        monkeypatch.setattr(chunks, "FEWEST_ROWS", 1)
    expected = outcome(as_plain(layer), inputs)
    torch.testing.assert_close(outcome(layer, inputs), expected, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("name", ["pool", "slots", "convolutions", "sparse", "neck"])
def test_half_precision_stays_near(name):
    torch.manual_seed(0)
    layer, inputs = CASES[name]()
    expected = as_plain(layer.double())(*inputs)
    inputs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.float() if t.requires_grad else t, inputs)
    with torch.autocast("cpu", torch.bfloat16):
        output = layer.float()(*inputs)
    output.sum().backward()
    assert (output - expected).norm() < 0.03 * expected.norm()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@pytest.mark.parametrize("name", ["pool", "slots", "sparse", "neck"])
def test_a_compiled_layer_gives_the_same(name):
    torch.manual_seed(0)
    layer, inputs = CASES[name]()
    expected = outcome(as_plain(layer.double()), inputs)
    layer.compile(backend="aot_eager")
    torch.testing.assert_close(outcome(layer, inputs), expected)


def test_a_pool_keeps_nothing_per_neighbour_but_the_index():
    def kept(slots):
        (layer, inputs) = neighbour_pool((64, 64, 64), slots)
        sizes = {}

        def pack(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = layer.double()(*inputs)
        return output.requires_grad and sum(sizes.values())

    assert kept(106) - kept(6) == 2 * 9 * 100 * 4


def test_far_coordinates_and_a_large_mean_lose_no_digits():
    torch.manual_seed(0)
    layer, (xyz, features, centres, neighbours) = neighbour_pool((8, 8, 8))
    inputs = [(tensor.detach() + shift).float() for tensor, shift in ((xyz, 4e5), (features, 300), (centres, 4e5))]
    expected = as_plain(layer).double()(*(tensor.double() for tensor in inputs), neighbours)
    torch.testing.assert_close(layer(*inputs, neighbours), expected.float(), rtol=0, atol=1e-3)


def test_no_groups_give_no_rows_and_leave_the_statistics():
    for layer, inputs in (
        (SlotPool(3, 5), [values(0, 4, 3)]),
        (NeighbourPool(2, (4, 5)), [values(1, 7, 3), values(1, 7, 2), values(1, 0, 3), torch.zeros(1, 0, 4).long()]),
    ):
        output = layer.double()(*inputs)
        output.sum().backward()
        assert output.shape[-2:] == (0, 5)
        assert not any(parameter.grad.any() for parameter in layer.parameters())
        assert all(m.running_var.eq(1).all() for m in layer.modules() if isinstance(m, nn.BatchNorm1d))


@pytest.mark.parametrize("name", CASES)
def test_a_second_derivative_is_right_or_refused(name):
    torch.manual_seed(0)
    layer, inputs = CASES[name]()
    leaf = torch.utils._pytree.tree_leaves(inputs)[0]

    def penalised(layer):
        (gradient,) = torch.autograd.grad(layer(*inputs).sin().sum(), leaf, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), list(layer.parameters()), materialize_grads=True)

    expected = penalised(as_plain(layer.double()))
    if "pool" in name:
        with pytest.raises(InputError, match="NeighbourPool has no second derivative"):
            penalised(layer)
    else:
        torch.testing.assert_close(penalised(layer), expected, rtol=1e-6, atol=1e-7)
