"""A widened weight against the fp32 copy that it stands for."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from zerotrain.tensors.widened import Widened, widened

ROWS = torch.tensor([3, 0, 3])
USES = {
    "linear": lambda w, x: F.linear(x, w),
    "transposed": lambda w, x: x @ w.T,
    "sliced": lambda w, x: x[:, 1:] @ w[:, 1:].mT,
    "chunked": lambda w, x: sum(x @ part.T for part in w.chunk(2)),
    "reshaped": lambda w, x: x @ w.T.reshape(8, 6).contiguous(),
    "embedding": lambda w, x: F.embedding(ROWS, w) * x,
    "indexed": lambda w, x: w[ROWS] * x,
    "einsum": lambda w, x: torch.einsum("bi,oi->bo", x, w),
    "norm": lambda w, x: F.layer_norm(x, (8,), w[0], w[1]),
    "joined": lambda w, x: torch.cat([w, x]).square(),
    "cast": lambda w, x: x.double() @ w.double().T,
    "bits": lambda w, x: x * (w.view(torch.int32) % 7).sum(),
}


def weight_and_input(dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    weight = nn.Parameter(torch.randn(6, 8, generator=generator).to(dtype), requires_grad=False)
    return weight, torch.randn(3, 8, generator=generator, requires_grad=True)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_it_gives_the_bits_of_an_fp32_copy(use, dtype, autocast):
    weight, x = weight_and_input(dtype)
    found = []
    for given in (widened(weight), weight.float()):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            result = use(given, x)
            with torch.inference_mode():
                inferred = use(given, x)
        found.append([result, inferred, *torch.autograd.grad(result.sum(), x)])
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autograd_keeps_no_copy(dtype, autocast):
    weight, x = weight_and_input(dtype)
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor),
        torch.autocast("cpu", torch.bfloat16, enabled=autocast),
    ):
        F.linear(x, widened(weight))
    (kept,) = (tensor for tensor in saved if tensor.numel() == weight.numel())
    assert (kept.stored if isinstance(kept, Widened) else kept).data_ptr() == weight.data_ptr()


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.mul_(2),
        lambda w: w.data[1:3].zero_(),
        lambda w: w.__setitem__(ROWS, 4.0),
        lambda w: setattr(w, "data", w * 2),
        lambda w: torch.add(w, w, out=w),
        lambda w: nn.init.constant_(w, 3),
    ],
)
def test_a_write_reaches_the_weight_and_is_counted(write):
    weight, _ = weight_and_input()
    expected = weight.float()
    write(expected)
    write(widened(weight))
    assert torch.equal(weight.float(), expected)
    assert weight._version > 0


def test_a_copy_is_a_plain_tensor_of_its_own():
    weight, _ = weight_and_input()
    before = weight.float()
    for copied in (copy.deepcopy(widened(weight)), widened(weight).to(torch.bfloat16), widened(weight).clone()):
        assert type(copied) is torch.Tensor
        copied.zero_()
    assert widened(weight).tolist() == before.tolist()


def test_it_is_one_parameter_while_it_is_used_and_needs_no_collector_to_go():
    weight, _ = weight_and_input()
    wide = widened(weight)
    assert wide is widened(weight)
    assert isinstance(wide, nn.Parameter)
    gc.disable()
    try:
        del wide
        assert weight._widened() is None
    finally:
        gc.enable()
