"""Keeps a cross-entropy's count in sight in a compiled model and in an evaluation, whose graphs do not show it."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional as F

from zerotrain.tensors.means import is_evaluating, traced
from zerotrain.torch_internals import never_compiled

_CROSS_ENTROPY = F.cross_entropy
_NLL_LOSS = F.nll_loss


def with_counted_labels(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The compiler still fuses the sum. Only the division, and what is computed from its result, run as they are."""
    # Under a TorchFunctionMode, torch 2.13 can confuse two methods of a tensor after a break in the graph.
    with mock.patch.multiple(F, cross_entropy=_cross_entropy, nll_loss=_nll_loss):
        return forward(*args, **kwargs)


def _cross_entropy(*args: Any, **kwargs: Any) -> Tensor:
    return _label_loss(_CROSS_ENTROPY, *args, **kwargs)


def _nll_loss(*args: Any, **kwargs: Any) -> Tensor:
    return _label_loss(_NLL_LOSS, *args, **kwargs)


def _label_loss(func: Any, input: Tensor, target: Tensor, *rest: Any, **settings: Any) -> Tensor:
    """torch's own modules give their settings by name."""
    if rest or settings.get("reduction", "mean") != "mean" or target.is_floating_point():
        return func(input, target, *rest, **settings)
    counts = target != settings.get("ignore_index", -100)
    weight = settings.get("weight")
    count = counts.sum() if weight is None else (weight[target * counts] * counts).sum()
    return _divide(func(input, target, **{**settings, "reduction": "sum"}), count)


@never_compiled
def _divide(total: Tensor, count: Tensor) -> Tensor:
    if is_evaluating():
        with torch.enable_grad():
            return traced(CountedMean.apply(total.detach().requires_grad_(), count))
    return traced(CountedMean.apply(total, count))


class CountedMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, count: Tensor) -> Tensor:
        ctx.counted = count
        return total / count

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.where(ctx.counted > 0, gradient / ctx.counted, 0), None
