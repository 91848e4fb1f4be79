import math

import pytest
import torch

from zerotrain.recipes.motion.model import forecast_losses

FUTURE = torch.tensor([[[1.0, 0], [2, 0], [3, 0]]])
# Mode 0 follows the truth and then ends 5 m off. Mode 1 strays, and ends 2.5 m off.
MODES = torch.tensor([[[[1.0, 0], [2, 0], [3, 5]], [[1, 0.5], [2, 2.5], [3, 2.5]]]])
LOGITS = torch.tensor([[0.75, 0.25]]).log()


def losses(valid, weight=1.0):
    count = len(valid)
    inputs = MODES.repeat(count, 1, 1, 1), LOGITS.repeat(count, 1), FUTURE.repeat(count, 1, 1)
    return {key: value.item() for key, value in forecast_losses(*inputs, torch.tensor(valid).bool(), weight).items()}


def test_a_worked_example():
    # Mode 1's steps are off by 0.5, 2 and 0 in y: smooth-L1 gives 0.125 and 1.5, among 6 numbers, times 2 modes.
    expected = dict(regression_loss=2 * 1.625 / 6, classification_loss=math.log(4), miss_rate=1, min_fde=2.5)
    assert losses([[1, 1, 1]]) == pytest.approx(expected)
    assert losses([[1, 1, 1]], weight=0.5) == pytest.approx(expected | dict(classification_loss=math.log(2)))


def test_the_winner_is_chosen_at_the_last_valid_step():
    expected = dict(regression_loss=0, classification_loss=-math.log(0.75), miss_rate=0, min_fde=0)
    assert losses([[1, 1, 0]]) == pytest.approx(expected)


def test_a_gap_is_bridged():
    # Steps 2 and 3 together are off by 2, so by 1 each.
    assert losses([[1, 0, 1]])["regression_loss"] == pytest.approx(2 * (0.125 + 0.5) / 4)


def test_targets_weigh_the_same_and_those_without_a_future_nothing():
    first = losses([[1, 1, 1]])
    second = losses([[1, 1, 0]])
    assert losses([[1, 1, 1], [0, 0, 0], [1, 1, 0]]) == pytest.approx({k: (first[k] + second[k]) / 2 for k in first})


def test_only_the_winner_is_pulled_and_only_by_regression():
    modes = MODES.clone().requires_grad_()
    result = forecast_losses(modes, LOGITS, FUTURE, torch.ones(1, 3, dtype=torch.bool), 1.0)
    assert not result["classification_loss"].requires_grad
    result["regression_loss"].backward()
    assert modes.grad[0].flatten(1).any(dim=1).tolist() == [False, True]
