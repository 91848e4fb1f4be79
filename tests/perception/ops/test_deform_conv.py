import itertools
import logging
import math
import sys

import pytest
import torch
from torch.nn import functional as F

from zerotrain.perception.ops import deform_conv
from zerotrain.perception.ops.deform_conv import DeformConv2d, deform_conv2d, portable_deform_conv2d


def slow_deform_conv2d(x, offset, mask, weight, bias):
    batch, _, height, width = x.shape
    size = weight.shape[-1]
    outputs = []
    for image, row, column in itertools.product(range(batch), range(height), range(width)):
        total = bias
        for tap, (i, j) in enumerate(itertools.product(range(size), repeat=2)):
            at_y = row + i - size // 2 + offset[image, 2 * tap, row, column]
            at_x = column + j - size // 2 + offset[image, 2 * tap + 1, row, column]
            top = math.floor(at_y.item())
            left = math.floor(at_x.item())
            for r, c in itertools.product((top, top + 1), (left, left + 1)):
                if 0 <= r < height and 0 <= c < width:
                    share = (1 - (at_y - r).abs()) * (1 - (at_x - c).abs()) * mask[image, tap, row, column]
                    total = total + share * (weight[:, :, i, j] @ x[image, :, r, c])
        outputs.append(total)
    return torch.stack(outputs).view(batch, height, width, -1).permute(0, 3, 1, 2)


def arguments(height=4, width=5, size=3, device="cpu"):
    torch.manual_seed(0)
    taps = size * size
    shapes = [(2, 3, height, width), (2, 2 * taps, height, width), (2, taps, height, width), (4, 3, size, size), (4,)]
    return [(1.5 * torch.randn(shape, dtype=torch.float64)).to(device).requires_grad_() for shape in shapes]


def assert_same_values_and_gradients(function, oracle, inputs):
    got = function(*inputs)
    expected = oracle(*inputs)
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-10)
    probe = torch.randn_like(got)
    gradients = [torch.autograd.grad(output, inputs, probe) for output in (got, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-10)


@pytest.fixture
def fresh_lookup():
    deform_conv.torchvision_deform_conv2d.cache_clear()
    yield
    deform_conv.torchvision_deform_conv2d.cache_clear()


@pytest.mark.parametrize("shape", [(4, 5, 3), (1, 1, 3), (3, 2, 5)])
def test_portable_version_equals_the_slow_one_at_large_offsets(shape):
    assert_same_values_and_gradients(portable_deform_conv2d, slow_deform_conv2d, arguments(*shape))


@pytest.mark.gpu
def test_on_a_gpu():
    assert_same_values_and_gradients(deform_conv2d, slow_deform_conv2d, arguments(device="cuda"))


def test_torchvision_is_used_and_agrees(monkeypatch):
    if deform_conv.torchvision_deform_conv2d() is None:
        pytest.skip("needs torchvision")
    monkeypatch.setattr(deform_conv, "portable_deform_conv2d", None)
    assert_same_values_and_gradients(deform_conv2d, slow_deform_conv2d, arguments())
    halves = [value.bfloat16() for value in arguments()]
    with torch.autocast("cpu", torch.bfloat16):
        got = deform_conv2d(*halves)
    torch.testing.assert_close(got, portable_deform_conv2d(*(value.float() for value in halves)), rtol=0, atol=1e-3)


def test_a_torchvision_that_does_not_load_is_reported_and_passed_over(tmp_path, monkeypatch, caplog, fresh_lookup):
    (tmp_path / "torchvision.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("torchvision", "torchvision.ops"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    inputs = arguments()
    with caplog.at_level(logging.WARNING, deform_conv.__name__):
        assert torch.equal(deform_conv2d(*inputs), portable_deform_conv2d(*inputs))
    assert "torchvision::nms" in caplog.text


def test_a_new_layer_is_half_a_plain_convolution():
    layer = DeformConv2d(3, 4).double()
    x = arguments()[0]
    torch.testing.assert_close(layer(x), F.conv2d(x, layer.weight, padding=1) / 2, rtol=0, atol=1e-12)


def test_positions_stay_exact_under_autocast_on_a_wide_map():
    stripes = (torch.arange(600) % 2).expand(1, 1, 1, 600).bfloat16()
    offset = torch.tensor([0, 0.25], dtype=torch.bfloat16).view(1, 2, 1, 1).expand(1, 2, 1, 600)
    with torch.autocast("cpu", torch.bfloat16):
        got = deform_conv2d(stripes, offset, torch.ones_like(stripes), torch.ones(1, 1, 1, 1), torch.zeros(1))
    torch.testing.assert_close(got.float(), 0.25 + stripes.float() / 2, rtol=0, atol=0.01)
