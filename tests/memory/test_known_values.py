"""A pass on fake tensors takes the path of the real one, or else fails."""

import pytest
import torch

from zerotrain.memory.known_values import KnownValues
from zerotrain.torch_internals import FakeTensorMode


@pytest.fixture
def scores():
    """Floats without values, with the mode in force."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    fake = mode.from_tensor(torch.randn(6, 4))
    with KnownValues(mode):
        yield fake


def test_labels_and_masks_decide_shapes(scores):
    labels = torch.tensor([-100, 3, 1, -100, 0, -100])
    has_label = labels != -100
    assert int(has_label.sum()) == 3 and torch.arange(6)[has_label].tolist() == [1, 2, 4]
    assert scores[has_label].shape == (3, 4) and scores[:, has_label[:4]].shape == (6, 2)


def test_floats_and_large_masks_take_no_memory(scores):
    positions = torch.arange(2**17)
    made = [positions[:, None] >= positions, torch.zeros(2**17, 2**17), positions.float()]
    assert [type(tensor) for tensor in made] == 3 * [type(scores)]


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.Tensor.numpy, torch.nonzero, lambda mask: int(mask.sum())])
def test_a_mask_that_the_weights_have_written_to_has_no_values(scores, read):
    mask = torch.zeros(2, 6, dtype=torch.bool)
    mask[0][scores.argmax(dim=0)] = True
    with pytest.raises(RuntimeError):
        read(mask)
