import dataclasses
import pickle

import numpy as np
import torch

from zerotrain.tensors.batches import self_contained


@dataclasses.dataclass
class Found:
    boxes: np.ndarray


def test_a_record_that_is_a_row_keeps_and_sends_only_that_row():
    batch = torch.arange(64_000.0).view(64, 1000).share_memory_()
    row, column, found = self_contained([{"row": batch[3]}, (batch[:, 5],), Found(batch.numpy()[7])])
    assert torch.equal(row["row"], batch[3]) and torch.equal(column[0], batch[:, 5])
    assert np.array_equal(found.boxes, batch[7]) and found.boxes.base is None
    assert not row["row"].is_shared() and column[0].untyped_storage().nbytes() == 64 * 4
    assert len(pickle.dumps(row)) < 5000
