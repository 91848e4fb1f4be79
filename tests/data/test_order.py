import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from tests.contract.models import Features, Movable, Pair, Slotted
from tests.toy import Points
from zerotrain.data.fetcher import Draw, Fetcher
from zerotrain.data.indexed.epochs import Epochs
from zerotrain.data.source import Split
from zerotrain.errors import InputError
from zerotrain.tensors.batches import to_device


@given(st.integers(1, 20), st.integers(1, 4), st.integers(1, 5), st.integers(0, 99), st.booleans(), st.data())
def test_any_split_takes_torchs_epoch_orders_end_to_end(length, ranks, share, seed, shuffle, data):
    accumulate, first_step = data.draw(st.integers(1, share)), data.draw(st.integers(0, 5))
    epochs, size, sampler = Epochs(length, seed, shuffle), ranks * share, []
    for epoch in range(9 * size // length + 1):
        order = DistributedSampler(range(length), num_replicas=1, rank=0, shuffle=shuffle, seed=seed)
        order.set_epoch(epoch)
        sampler += [(epoch, index) for index in order]
    for position in range(first_step * size, 9 * size, size):
        parts = [part for rank in range(ranks) for part in Split(size, ranks, accumulate, rank).spans(position)]
        assert len(parts) == ranks * accumulate and all(parts)
        assert [epochs.draw(i).key for part in parts for i in part] == sampler[position : position + size]


def test_augmentation_depends_on_seed_epoch_and_index_alone():
    def x(seed, *draws):
        return Fetcher(Points(), seed).fetch([Draw(*draw) for draw in draws]).batch["x"][-1]

    state = torch.get_rng_state()
    assert torch.equal(x(0, (1, 4)), x(0, (0, 2), (1, 4)))
    assert not torch.equal(x(0, (1, 4)), x(0, (2, 4))) and not torch.equal(x(0, (1, 4)), x(1, (1, 4)))
    assert torch.equal(state, torch.get_rng_state())


def test_an_unknown_augmentation_is_named():
    with pytest.raises(InputError, match="Did you mean jitter"):
        Fetcher(Points(), 0, ["jiter"])


def test_batches_move_uncast_however_they_nest():
    x = torch.zeros(2, dtype=torch.float64)
    moved = to_device({"a": [Pair(Features(x), (Slotted(x), "name"))], "b": Movable(x), "c": None}, "meta")
    pair = moved["a"][0]
    tensors = [pair.left.values, pair.right[0].values, moved["b"].values[0]]
    assert {(tensor.device.type, tensor.dtype) for tensor in tensors} == {("meta", torch.float64)}
    assert pair.right[1] == "name" and moved["c"] is None and x.is_cpu
