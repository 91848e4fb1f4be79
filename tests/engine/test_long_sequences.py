"""`engine.tile` and `engine.offload_activations`, on one module at a time. The contract has them under each engine."""

import copy
import weakref

import pytest
import torch
from torch import nn

from tests.launch import OFFLOAD_PATH
from zerotrain.engine.model.modules import callable_modules
from zerotrain.engine.transforms.kept_inputs import offloader
from zerotrain.engine.transforms.recompute import recompute
from zerotrain.engine.transforms.tile import tile
from zerotrain.errors import InputError
from zerotrain.recipes.gpt.model import GPT, Attention
from zerotrain.runtime.disk.offload_file import OffloadFile
from zerotrain.tensors import chunks


@pytest.fixture(autouse=True)
def short_tiles(monkeypatch):
    monkeypatch.setattr(chunks, "CPU_TILE", 16)


class Calls(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, *args):
        return self.function(self.inner, *args)


def lean(model, tiled=(), recomputed=()):
    model = copy.deepcopy(model)
    tile(model, callable_modules(model, tiled, "engine.tile"))
    recompute(model, callable_modules(model, recomputed, "engine.recompute"), offloader(OffloadFile(OFFLOAD_PATH, 0)))
    return model


def gradients(model, batch):
    torch.manual_seed(0)
    model(batch).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def gpt(**settings):
    return GPT(3, 16, 2, 64, **settings), torch.randint(256, (2, 38)), "blocks.*.feed_forward"


def llama():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=40, num_hidden_layers=3, num_attention_heads=2
    )

    class Wrapped(Calls):
        block_patterns = ("*.[0-9]*",)

    model = Wrapped(
        lambda inner, ids: inner(ids, labels=ids, use_cache=False).loss, transformers.LlamaForCausalLM(config)
    )
    return model, torch.randint(50, (2, 37)), "blocks.*.mlp"


@pytest.mark.parametrize("build", [gpt, llama])
def test_offloaded_inputs_give_the_same_bits_and_tiles_only_round_otherwise(build):
    model, batch, mlp = build()
    offloaded, tiled = lean(model, recomputed=["blocks"]), lean(model, [mlp], ["blocks"])
    lengths = set()
    first_layer = next(tiled.get_submodule(callable_modules(tiled, [mlp], "")[0]).children())
    first_layer.register_forward_pre_hook(lambda _, args: lengths.add(args[0].shape[1]))
    expected = gradients(model, batch)
    torch.testing.assert_close(gradients(offloaded, batch), expected, rtol=0, atol=0)
    torch.testing.assert_close(gradients(tiled, batch), expected, rtol=1e-4, atol=1e-7)
    assert lengths == {16, 8, 5}, "the trial's pair of tiles, the tiles, and the rest"


def test_the_trial_of_a_tiled_module_draws_no_random_number_and_spoils_no_cast():
    model, batch, mlp = gpt(dropout=0.3)
    tiled = lean(model, [mlp])
    torch.testing.assert_close(gradients(tiled, batch), gradients(model, batch), rtol=1e-4, atol=1e-7)
    with torch.autocast("cpu", torch.bfloat16):
        assert all(gradient is not None for gradient in gradients(lean(model, [mlp]), batch).values())


def test_a_replayed_tile_has_the_dropout_mask_of_its_first_run():
    model = lean(nn.Sequential(nn.Sequential(nn.Dropout(0.5))), ["0.0"], ["0"])
    x = torch.ones(2, 37, 4, requires_grad=True)
    output = model(x * 1)
    output.sum().backward()
    assert torch.equal(x.grad, output) and 0 < output.count_nonzero() < output.numel()


def test_an_offloaded_input_is_let_go_and_one_given_twice_is_one_again():
    same = []
    block = Calls(lambda inner, a, b: same.append(a is b) or inner(a) * b, nn.Linear(4, 4))
    model = lean(nn.Sequential(block), recomputed=["0"])
    x = torch.ones(3, 4, requires_grad=True) * 2
    memory = weakref.ref(x.untyped_storage())
    loss = model[0](x, x).sum()
    del x
    assert memory() is None
    loss.backward()
    assert same == [True, True]


def test_an_offloaded_input_that_the_module_changes_is_refused():
    model = lean(nn.Sequential(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4))), recomputed=["0"])
    with pytest.raises(InputError, match="changed in place"):
        model(torch.ones(3, 4, requires_grad=True) * 2).sum().backward()


def _silent_attention():
    attention = Attention(4, 1, 0.0)
    nn.init.zeros_(attention.out.weight)
    return attention


NOT_ALONE = {
    "attention": (lambda: Attention(4, 1, 0.0), "mixes positions"),
    "attention that starts at zero": (_silent_attention, "mixes positions"),
    "the next position": (lambda: Calls(lambda _, x: torch.cat([x[:, 1:], x[:, -1:]], 1)), "mixes positions"),
    "BatchNorm": (lambda: Calls(lambda norm, x: norm(x.mT).mT, nn.BatchNorm1d(4)), "mixes positions"),
    "a table of places": (lambda: Calls(lambda _, x: x + torch.arange(x.shape[1])[:, None]), "by its place"),
    "a layer over the positions": (lambda: Calls(lambda mix, x: mix(x.mT).mT, nn.Linear(37, 37)), "fails on a part"),
    "pooling": (lambda: Calls(lambda _, x: x.mean(1)), "a row for each position"),
    "a tuple": (lambda: nn.LSTM(4, 4, batch_first=True), "a row for each position"),
}


@pytest.mark.parametrize("name", NOT_ALONE)
def test_a_module_that_does_not_treat_each_position_alone_is_refused(name):
    build, words = NOT_ALONE[name]
    with pytest.raises(InputError, match=f"engine.tile: 0 .*{words}"):
        lean(nn.Sequential(build()), ["0"])(torch.randn(2, 37, 4))


def test_a_short_sequence_and_a_second_tensor_are_refused_at_once():
    with pytest.raises(InputError, match="mixes positions"):
        lean(nn.Sequential(Attention(4, 1, 0.0)), ["0"])(torch.randn(1, 3, 4))
    with pytest.raises(InputError, match="is given 2 tensors"):
        lean(nn.Sequential(nn.Bilinear(4, 4, 4)), ["0"])[0](torch.ones(9, 4), torch.ones(9, 4))
