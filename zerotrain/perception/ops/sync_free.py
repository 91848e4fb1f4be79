"""Stand-ins for torch calls that make the host wait until a GPU has finished all its queued work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def constant(values: Sequence[Any], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_tensor(values, dtype)`. Only a copy from pinned memory is sure to be queued."""
    tensor = torch.tensor(values, dtype=dtype or like.dtype, device="cpu")
    if like.is_cuda:
        tensor = tensor.pin_memory()
    return tensor.to(like.device, non_blocking=True)


def group_indices(sizes: Sequence[int], like: Tensor) -> Tensor:
    """For groups of these sizes that lie end to end, each row's group, on the device of `like`."""
    return torch.repeat_interleave(constant(sizes, like, torch.long), output_size=sum(sizes))


def true_indices(mask: Tensor, count: int) -> Tensor:
    """`mask.nonzero()[:, 0]`, for a mask (N,) that is known to hold `count` true values."""
    return torch.searchsorted(mask.cumsum(0), torch.arange(1, count + 1, device=mask.device))
