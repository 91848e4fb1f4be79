import struct

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from zerotrain.tensors.raw_bytes import bytes_of


def test_the_bytes_are_those_of_the_values_in_their_order():
    assert bytes_of(torch.arange(4.0).view(2, 2).t()) == struct.pack("4f", 0, 2, 1, 3)
    assert bytes_of(torch.arange(4.0)[2::2]) == struct.pack("f", 2)
    assert bytes_of(torch.empty(0)) == b""


def test_a_subclass_that_only_wraps_tensors_is_refused():
    with pytest.raises(RuntimeError, match="tensor subclasses"):
        bytes_of(TwoTensor(torch.ones(3), torch.ones(3)))
