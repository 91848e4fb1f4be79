"""Float8 weights get their scales, in each layout that is in use, or are refused."""

import itertools
import random

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.weights.saving import net
from tests.weights.test_files import STILL
from zerotrain.errors import InputError
from zerotrain.weights.module import load_into

FLOAT8 = torch.float8_e4m3fn


def quantised(weight, rows, columns):
    """The codes, the scales and what they stand for, worked out one block at a time."""
    tops = range(0, weight.shape[0], rows)
    lefts = range(0, weight.shape[1], columns)
    codes = torch.empty_like(weight)
    meant = torch.empty_like(weight)
    scales = torch.empty(len(tops), len(lefts))
    for (i, top), (j, left) in itertools.product(enumerate(tops), enumerate(lefts)):
        block = slice(top, top + rows), slice(left, left + columns)
        scales[i, j] = weight[block].abs().max() / 448
        codes[block] = (weight[block] / scales[i, j]).to(FLOAT8).float()
        meant[block] = codes[block] * scales[i, j]
    return codes.to(FLOAT8), scales, meant


@pytest.fixture
def loaded(tmp_path):
    def load(tensors, layer=None):
        layer = layer or nn.Linear(*reversed(tensors["weight"].shape), bias=False)
        save_file({f"model.0.{name}": tensor for name, tensor in tensors.items()}, tmp_path / "saved.safetensors")
        assert not load_into(nn.Sequential(layer), tmp_path / "saved.safetensors").differences()
        return layer.weight.detach()

    return load


@pytest.mark.parametrize("seed", range(8))
def test_each_layout_of_scales(loaded, seed):
    draw = random.Random(seed)
    rows = draw.choice([3, 128, 192, 300])
    columns = draw.choice([5, 256, 200])
    weight = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))
    for block, shape in [((rows, columns), ()), ((1, columns), (-1,)), ((1, columns), None), ((128, 128), None)]:
        codes, scales, meant = quantised(weight, *block)
        name = draw.choice(["weight_scale", "weight_scale_inv", "scale_weight", "scale"])
        saved = {"weight": codes, name: scales if shape is None else scales.view(shape), "input_scale": torch.ones(1)}
        assert torch.equal(loaded(saved), meant)


def test_scales_may_be_exponents(loaded):
    codes = torch.randn(2, 64).to(FLOAT8)
    exponents = torch.tensor([[127, 126], [129, 120]], dtype=torch.uint8)
    meant = (codes.float().view(2, 2, 32) * torch.tensor([[1, 0.5], [4, 2**-7]])[..., None]).view(2, 64)
    assert torch.equal(loaded({"weight": codes, "weight_scale": exponents}), meant)


def test_weights_that_were_only_rounded_and_scales_that_the_model_applies_stay_as_they_are(loaded):
    rounded = torch.randn(4, 6).to(FLOAT8)
    assert torch.equal(loaded({"weight": rounded}), rounded.float())
    layer = nn.Linear(6, 4, bias=False)
    layer.register_buffer("weight_scale", torch.ones(1, 1))
    codes, scales, _ = quantised(torch.randn(4, 6), 4, 6)
    assert torch.equal(loaded({"weight": codes, "weight_scale": scales}, layer), codes.float())
    assert torch.equal(layer.weight_scale, scales)


@pytest.mark.parametrize(
    ("beside", "message"),
    [
        ({}, "with no scale beside it"),
        ({"w_scales": torch.ones(1)}, "not clear which of model.0.w_scales is its scale"),
        ({"weight_scale": torch.ones(2, 1)}, r"not clear how its scales of shape \[2, 1\]"),
        ({"weight_scale": torch.ones(5)}, r"not clear how its scales of shape \[5\]"),
    ],
)
def test_codes_whose_scale_is_not_clear_are_refused(loaded, beside, message):
    codes, _, _ = quantised(torch.randn(6, 5), 6, 5)
    with pytest.raises(InputError, match=message):
        loaded({"weight": codes} | beside)


def test_a_sharded_model_gets_the_scaled_weights(project):
    model = net()
    codes, scales, meant = quantised(model.backbone[0].weight.detach(), 1, 5)
    saved = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    saved |= {"backbone.0.weight": codes, "backbone.0.weight_scale": scales}
    save_file(saved, project.folder / "float8.safetensors")
    project.configure(STILL)
    done = project.train("--finetune", "float8.safetensors", "--nproc", 2, "--zero", 3)
    assert torch.equal(project.weights()["backbone.0.weight"], meant) and "only saved" not in done.stdout
