"""Keeps BatchNorm's running statistics close to the weights from the first step on.

torch starts them at a mean of 0 and a variance of 1, and moves them by a fixed momentum. After a short run they still
hold those values and those of the earliest weights, so a model that has learned its task scores nothing in eval mode.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from zerotrain.perception.ops.sync_free import constant, group_indices
from zerotrain.tensors.floats import at_least_fp32
from zerotrain.torch_internals import BatchNormBase, foreach_copy_, never_compiled

Forward = TypeVar("Forward", bound=Callable[..., Any])

# The statistics rest on about the last tenth of the batches so far, until the layer's own momentum asks for fewer.
_PARTS = 10


def settles_norms(forward: Forward) -> Forward:
    """Decorates the `forward` of a model that calls each of its BatchNorm layers at most once.

    A layer's n-th batch then has a momentum of 10 / (n + 9), for as long as that is more than the layer's own. The
    first batch thus replaces the starting values. Outputs and gradients in training mode do not change.
    """

    @functools.wraps(forward)
    def settling(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        norms = _tracking_norms(model)
        if not norms:
            return forward(model, *args, **kwargs)
        before = _read(norms)
        output = forward(model, *args, **kwargs)
        _lengthen_update(norms, before)
        return output

    return cast(Forward, settling)


@never_compiled
def _tracking_norms(model: nn.Module) -> list[BatchNormBase]:
    norms = [module for module in model.modules() if isinstance(module, BatchNormBase)]
    return [norm for norm in norms if norm.training and norm.track_running_stats and norm.momentum]


def _statistics(norms: Sequence[Any]) -> list[Tensor]:
    # BatchNorm saves them for a backward pass that does not read them, so a write must not count as a new version.
    return [norm.running_mean.data for norm in norms] + [norm.running_var.data for norm in norms]


@never_compiled
def _read(norms: Sequence[BatchNormBase]) -> Tensor:
    """The means and the variances of all channels, as two rows."""
    return at_least_fp32(torch.cat(_statistics(norms))).view(2, -1)


@never_compiled
def _lengthen_update(norms: Sequence[Any], before: Tensor) -> None:
    """To set each layer's momentum from its count of batches, the host would have to wait for the device."""
    batches = torch.stack([norm.num_batches_tracked for norm in norms]).to(before)
    wanted = _PARTS / (batches + _PARTS - 1)
    gains = (wanted / constant([norm.momentum for norm in norms], before)).clamp(min=1)
    widths = [norm.num_features for norm in norms]
    after = before.lerp(_read(norms), gains[group_indices(widths, before)])
    # Rounding may take the variance of a constant channel below zero.
    after[1].clamp_(min=0)
    foreach_copy_(_statistics(norms), after.flatten().split(2 * widths))
