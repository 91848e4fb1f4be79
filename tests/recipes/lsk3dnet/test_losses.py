from itertools import pairwise

import torch
from hypothesis import given
from hypothesis import strategies as st

from zerotrain.recipes.lsk3dnet.model import lovasz_softmax


def by_definition(probabilities, labels):
    """The Lovasz extension as an integral over thresholds, of the Jaccard loss of the points whose error is above."""
    losses = []
    for label in set(labels):
        truth = {index for index, other in enumerate(labels) if other == label}
        errors = [abs(int(index in truth) - row[label]) for index, row in enumerate(probabilities)]
        thresholds = [0, *sorted(errors)]
        loss = 0
        for low, high in pairwise(thresholds):
            wrong = {index for index, error in enumerate(errors) if error >= high}
            loss = loss + (high - low) * len(wrong) / len(truth | wrong)
        losses.append(loss)
    return sum(losses) / len(losses)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=12), st.integers(0, 99))
def test_value_and_gradient_match_the_definition(labels, seed):
    torch.manual_seed(seed)
    probabilities = torch.randn(len(labels), 4, dtype=torch.float64).softmax(1).requires_grad_()
    losses = lovasz_softmax(probabilities, torch.tensor(labels)), by_definition(probabilities, labels)
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, probabilities) for loss in losses))


def test_certain_predictions_give_one_minus_mean_iou():
    loss = lovasz_softmax(torch.eye(3)[[1, 1, 2, 2]], torch.tensor([1, 1, 1, 2]))
    torch.testing.assert_close(loss, torch.tensor(1 - (2 / 3 + 1 / 2) / 2))
