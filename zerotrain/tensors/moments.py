"""What a BatchNorm layer can be given in place of values that are too many to hold."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Affine(NamedTuple):
    """What the layer would do to the values: `values * scale + shift`."""

    scale: Tensor
    shift: Tensor


class Moments(NamedTuple):
    """Each channel's mean and biased variance over so many `values`, shaped (1, channels, 1, ...).

    torch's BatchNorm layers take this as their input. They keep their running statistics as ever, and return an
    `Affine` that is differentiable in the moments. A layer in eval mode reads only their shape.
    """

    mean: Tensor
    variance: Tensor
    values: int

    def dim(self) -> int:
        return self.mean.dim()

    def size(self, axis: int) -> int:
        return self.mean.size(axis) if axis else self.values

    def numel(self) -> int:
        return self.values * self.mean.numel()

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm:
            return NotImplemented
        return _batch_norm(*args, **(kwargs or {}))


def affine(mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Affine:
    scale = (variance + eps).rsqrt()
    if weight is not None:
        scale = scale * weight.view_as(scale)
    if bias is None:
        return Affine(scale, -mean * scale)
    return Affine(scale, bias.view_as(scale) - mean * scale)


def _batch_norm(
    given: Moments,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Affine:
    mean, variance, values = given
    if not training:
        # Copies, since a later call in training mode may change them before this one's backward pass.
        mean = running_mean.to(given.mean.dtype, copy=True).view_as(given.mean)
        variance = running_var.to(given.mean.dtype, copy=True).view_as(given.mean)
    elif running_mean is not None and values > 1:
        running_mean.lerp_(mean.detach().flatten().to(running_mean.dtype), momentum)
        running_var.lerp_((variance.detach().flatten() * (values / (values - 1))).to(running_var.dtype), momentum)
    return affine(mean, variance, weight, bias, eps)
