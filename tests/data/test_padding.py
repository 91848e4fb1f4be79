"""Samples with tokens are padded where the data set has no `collate`. Others are joined as torch joins them."""

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from zerotrain.data.fetcher import Draw, Fetcher


def batch_of(*samples):
    return Fetcher(samples, seed=0).fetch([Draw(0, index) for index in range(len(samples))]).batch


def as_lists(batch):
    return {key: value.tolist() if isinstance(value, torch.Tensor) else value for key, value in batch.items()}


@pytest.mark.parametrize("kind", [list, torch.tensor, np.array])
def test_tokens_are_padded_and_masked(kind):
    first = dict(input_ids=kind([5, 6, 7]), token_type_ids=kind([1, 1, 1]), labels=kind([-100, 6, 7]), name="a")
    second = dict(input_ids=kind([8]), token_type_ids=kind([1]), labels=kind([8]), name="b")
    assert as_lists(batch_of(first, second)) == dict(
        input_ids=[[5, 6, 7], [8, 0, 0]],
        token_type_ids=[[1, 1, 1], [1, 0, 0]],
        labels=[[-100, 6, 7], [8, -100, -100]],
        name=["a", "b"],
        attention_mask=[[1, 1, 1], [1, 0, 0]],
    )


def test_lists_of_one_length_are_rows_too():
    sample = dict(input_ids=[5, 6], attention_mask=[0, 1], labels=[0.0, 1.0, 1.0])
    assert as_lists(batch_of(sample)) == {key: [value] for key, value in sample.items()}


def test_a_transcript_is_padded_beside_its_recording():
    batch = batch_of(dict(input_features=[[0.5, 1.0]], labels=[3, 4]), dict(input_features=[[2.0, 3.0]], labels=[]))
    assert as_lists(batch) == dict(input_features=[[[0.5, 1.0]], [[2.0, 3.0]]], labels=[[3, 4], [-100, -100]])


def test_packed_rows_get_no_mask():
    batch = batch_of(
        dict(input_ids=[5, 6, 7, 8], position_ids=[0, 1, 0, 1]), dict(input_ids=[9, 9], position_ids=[0, 1])
    )
    assert as_lists(batch) == dict(input_ids=[[5, 6, 7, 8], [9, 9, 0, 0]], position_ids=[[0, 1, 0, 1]] * 2)


def test_what_does_not_follow_the_tokens_is_not_padded():
    with pytest.raises(ValueError, match=r'"spans" has the lengths \[1, 3\].* collate'):
        batch_of(dict(input_ids=[5, 6], spans=[1]), dict(input_ids=[7], spans=[1, 2, 3]))


@pytest.mark.parametrize(
    "sample", [dict(size=[3, 4], labels=[1, 2]), dict(input_ids=torch.arange(3), size=[3, 4]), ([1, 2], 0.5)]
)
def test_other_samples_are_left_to_torch(sample):
    torch.testing.assert_close(batch_of(sample, sample), default_collate([sample, sample]))
