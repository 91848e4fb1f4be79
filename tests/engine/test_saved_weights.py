import weakref

import torch
from torch import nn

from zerotrain.engine.gating.saved_weights import Opening


def test_an_activation_is_not_taken_for_a_weight_that_was_released():
    weights = [nn.Parameter(torch.zeros(7)) for _ in range(50)]
    opening, memory = Opening(None, weights, lambda _: None), weakref.ref(weights[0].untyped_storage())
    for weight in weights:
        weight.data = torch.zeros(7)
    inputs = [torch.full((7,), 3.0, requires_grad=True) for _ in range(200)]
    with opening.saving_by_reference():
        loss = sum(x.square().sum() for x in inputs)
    assert memory() is None
    assert all(gradient.eq(6).all() for gradient in torch.autograd.grad(loss, inputs))
