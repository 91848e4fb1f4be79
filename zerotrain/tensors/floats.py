"""The types that layers compute in, under autocast and outside it."""

import torch
from torch import Tensor


def at_least_fp32(tensor: Tensor) -> Tensor:
    """In at least fp32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def product_dtype(tensor: Tensor) -> torch.dtype:
    """Autocast's type where that is on, and otherwise the tensor's own."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def full_precision(like: Tensor) -> torch.autocast:
    """A context in which autocast is off."""
    return torch.autocast(like.device.type, enabled=False)
