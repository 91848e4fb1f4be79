"""Folds a BatchNorm into the linear layer before it, in training too, so that neither's output need ever exist.

The moments of a linear layer's output follow from the mean and the covariance of its input.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zerotrain.errors import InputError
from zerotrain.tensors.chunks import rows_per_chunk
from zerotrain.tensors.floats import at_least_fp32, full_precision
from zerotrain.tensors.moments import Affine, Moments
from zerotrain.torch_internals import never_compiled

_NARROW = 16


class RowStatistics(NamedTuple):
    """The mean (C,) and the biased covariance (C, C) of so many `rows`."""

    mean: Tensor
    covariance: Tensor
    rows: int

    @classmethod
    def unused(cls, width: int, like: Tensor) -> "RowStatistics":
        """For a norm that uses its running statistics."""
        return cls(like.new_zeros(width), like.new_zeros(width, width), 0)

    def through(self, weight: Tensor, bias: Tensor | None = None) -> Moments:
        """The moments of `F.linear(rows, weight, bias)`."""
        variance = ((weight @ self.covariance) * weight).sum(1).clamp(min=0)
        return Moments(nn.functional.linear(self.mean[None], weight, bias), variance[None], self.rows)


class StatisticsSum:
    """Adds up `RowStatistics` over chunks. To lose no digits, rows are centred first and chunks are summed in fp64."""

    def __init__(self, width: int, like: Tensor) -> None:
        self._centre = like.new_zeros(width)
        self._rows = 0
        self._sum = like.new_zeros(width, dtype=torch.float64)
        self._products = like.new_zeros(width, width, dtype=torch.float64)

    def add(self, groups: Tensor, repeats: int = 0) -> None:
        """`groups` is (groups, rows, C), and the first row of each counts `repeats` more times."""
        if not self._rows and groups.numel():
            self._centre = groups.mean((0, 1))
        groups = groups - self._centre
        self._rows += len(groups) * (groups.shape[1] + repeats)
        self._sum += groups.sum((0, 1))
        if repeats:
            self._sum += repeats * groups[:, 0].sum(0)
            groups[:, 0] *= (1 + repeats) ** 0.5
        # A CPU sums a narrow product row by row, which in fp32 loses digits.
        rows = groups.flatten(0, 1).double() if groups.shape[2] <= _NARROW else groups.flatten(0, 1)
        self._products += rows.T @ rows

    def result(self) -> tuple[Tensor, Tensor]:
        offset = self._sum / max(self._rows, 1)
        dtype = self._centre.dtype
        covariance = self._products / max(self._rows, 1) - offset.outer(offset)
        return (self._centre + offset).to(dtype), covariance.to(dtype)


def row_gradient(mean: Tensor, grad_mean: Tensor, grad_covariance: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The gradient that a row gets through `RowStatistics` is `constant + row @ matrix`. This gives the two."""
    matrix = (grad_covariance + grad_covariance.T) / max(rows, 1)
    return grad_mean / max(rows, 1) - mean @ matrix, matrix


class _StatisticsOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> tuple[Tensor, Tensor]:
        width = values.shape[-1]
        rows = values.shape[1:-1].numel()
        sums = StatisticsSum(width, at_least_fp32(values[:0]))
        groups_per_chunk = max(rows_per_chunk(width, values.device) // rows, 1)
        for part in values.split(groups_per_chunk):
            sums.add(at_least_fp32(part).reshape(-1, rows, width))
        mean, covariance = sums.result()
        ctx.save_for_backward(values, mean)
        return mean, covariance

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_covariance: Tensor) -> Tensor:
        values, mean = ctx.saved_tensors
        with full_precision(values):
            constant, matrix = row_gradient(mean, grad_mean, grad_covariance, values.shape[:-1].numel())
            return nn.functional.linear(at_least_fp32(values), matrix, constant).to(values.dtype)


def statistics_for(norm: nn.Module, values: Tensor) -> RowStatistics:
    """Those of `values` (N, ..., C), if `norm` has a use for them."""
    if not uses_batch_statistics(norm):
        return RowStatistics.unused(values.shape[-1], at_least_fp32(values[:0]))
    mean, covariance = _StatisticsOf.apply(values)
    return RowStatistics(mean, covariance, values.shape[:-1].numel())


def fold(weight: Tensor, bias: Tensor | None, norm: nn.Module, statistics: RowStatistics) -> tuple[Tensor, Tensor]:
    """The weight and the bias of one linear layer that equals `norm(F.linear(rows, weight, bias))`."""
    weight = at_least_fp32(weight)
    scale, shift = after_product(weight, bias, norm, statistics)
    return scale.T * weight, shift[0]


def after_product(weight: Tensor, bias: Tensor | None, norm: nn.Module, statistics: RowStatistics) -> Affine:
    """What the bias and then the norm do to `rows @ weight.T`."""
    if bias is not None:
        bias = at_least_fp32(bias)
    scale, shift = normalise(norm, statistics.through(weight, bias))
    if bias is not None:
        shift = shift + scale * bias
    return Affine(scale, shift)


@never_compiled
def normalise(norm: nn.Module, moments: Moments) -> Affine:
    is_joined = isinstance(norm, nn.SyncBatchNorm) and norm.training and "forward" not in vars(norm)
    if is_joined and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        raise InputError(
            "torch's SyncBatchNorm cannot join the moments of zerotrain's perception layers by itself. "
            "Train the model with zerotrain.wrap or zerotrain.train, or use a plain BatchNorm there."
        )
    result: Affine = norm(moments)
    return result


def uses_batch_statistics(norm: nn.Module) -> bool:
    return norm.training or norm.running_mean is None
