"""The chunked output layer against torch's own."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from zerotrain.logits import Targets, linear_cross_entropy
from zerotrain.recipes.gpt import GPT

VOCABULARY = 4200


def inputs(tokens, dtype=torch.float64):
    torch.manual_seed(tokens)
    leaves = [
        torch.randn(*shape, dtype=dtype, requires_grad=True) for shape in [(tokens, 5), (VOCABULARY, 5), (VOCABULARY,)]
    ]
    return leaves, torch.randint(VOCABULARY, (tokens,)).masked_fill(torch.rand(tokens) < 0.3, -100)


@pytest.mark.parametrize("tokens", [2, 128, 300])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_loss_and_two_backward_passes(tokens, reduction):
    leaves, classes = inputs(tokens)
    ours = linear_cross_entropy(*leaves, Targets(classes, reduction=reduction, steps=[0.25, "tanh", 4.0]))
    expected = F.cross_entropy(4 * (F.linear(*leaves) / 4).tanh(), classes, reduction=reduction)
    torch.testing.assert_close(ours, expected)
    for factor in (3, -2):
        torch.testing.assert_close(
            *(torch.autograd.grad(factor * loss, leaves, retain_graph=True) for loss in (ours, expected))
        )


def test_a_second_derivative():
    leaves, classes = inputs(200)
    losses = linear_cross_entropy(*leaves, Targets(classes)), F.cross_entropy(F.linear(*leaves), classes)
    penalties = [torch.autograd.grad(loss, leaves[0], create_graph=True)[0].square().sum() for loss in losses]
    torch.testing.assert_close(*(torch.autograd.grad(penalty, leaves) for penalty in penalties))


def test_with_no_label_the_mean_is_nan_and_the_gradient_zero_as_in_torch():
    leaves, classes = inputs(9)
    loss = linear_cross_entropy(*leaves, Targets(classes.fill_(-100)))
    assert loss.isnan() and not any(gradient.any() for gradient in torch.autograd.grad(loss, leaves))


@pytest.mark.parametrize("half_weights", [False, True])
def test_bf16_is_as_near_as_torchs_own(half_weights):
    leaves, classes = inputs(300, torch.bfloat16 if half_weights else torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        losses = linear_cross_entropy(*leaves, Targets(classes)), F.cross_entropy(F.linear(*leaves).float(), classes)
    torch.testing.assert_close(*losses)
    for ours, theirs in zip(*(torch.autograd.grad(loss, leaves) for loss in losses), strict=True):
        assert (ours - theirs).float().norm() < 0.01 * theirs.float().norm()


def test_the_gpt_has_the_gradient_of_its_tokens_losses():
    torch.manual_seed(0)
    model = GPT(1, 16, 2, 100, VOCABULARY)
    batch = torch.randint(VOCABULARY, (3, 101))
    losses = model(batch), model.predict(batch).mean()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))


@pytest.mark.parametrize("layer_trains", [True, False])
def test_each_tokens_own_loss_and_two_backward_passes(layer_trains):
    leaves, classes = inputs(300)
    for leaf in leaves[1:]:
        leaf.requires_grad_(layer_trains)
    ours = linear_cross_entropy(*leaves, Targets(classes, reduction="none", steps=[0.25, "tanh", 4.0]))
    expected = F.cross_entropy(4 * (F.linear(*leaves) / 4).tanh(), classes, reduction="none")
    torch.testing.assert_close(ours, expected)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    for factors in torch.randn(2, 300, dtype=torch.float64):
        torch.testing.assert_close(
            *(torch.autograd.grad(losses, wanted, factors, retain_graph=True) for losses in (ours, expected))
        )


def test_a_cpu_computes_no_logits_for_tokens_without_a_label():
    leaves, classes = inputs(300)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        linear_cross_entropy(*leaves, Targets(classes))
    assert counter.get_total_flops() == 2 * 5 * VOCABULARY * classes.ne(-100).sum()
