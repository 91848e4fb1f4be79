"""Reaches the normalisation inside a BatchNorm subclass that has a `forward` of its own, as timm's do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from zerotrain.errors import InputError
from zerotrain.torch_internals import BatchNormBase, never_compiled

# From the input, the weight and the bias. It also updates the layer's running statistics and its count of batches.
Normalise = Callable[[Any, Any, Any], Any]


def has_own_forward(layer: nn.Module) -> bool:
    return type(layer).forward not in (BatchNormBase.forward, nn.SyncBatchNorm.forward)


def cannot_synchronise(name: str, reason: str) -> InputError:
    return InputError(
        f"{name} cannot be synchronised over the ranks: {reason}. Use torch's BatchNorm there, put it in eval mode, "
        "or set engine.sync_bn=False to give each rank statistics of its own."
    )


@never_compiled
def call_own_forward(name: str, layer: BatchNormBase, normalise: Normalise, *args: Any, **kwargs: Any) -> Any:
    """The layer's own `forward` in training mode, with `normalise` in place of `F.batch_norm`."""
    with _Redirected(name, layer, normalise) as mode:
        output = type(layer).forward(layer, *args, **kwargs)
    if not mode.was_called and any(isinstance(x, torch.Tensor) and x.numel() for x in args):
        raise cannot_synchronise(name, f"the forward of {type(layer).__name__} does not call F.batch_norm")
    return output


class _Redirected(TorchFunctionMode):
    def __init__(self, name: str, layer: BatchNormBase, normalise: Normalise) -> None:
        super().__init__()
        self.name = name
        self.layer = layer
        self.normalise = normalise
        self.was_called = False
        self.batches = None if layer.num_batches_tracked is None else layer.num_batches_tracked.clone()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm:
            return func(*args, **(kwargs or {}))
        self.was_called = True
        # torch hands on the input and the statistics by position, and the rest by name.
        x, running_mean, _ = args
        if not kwargs["training"]:
            return func(*args, **kwargs)
        if running_mean is not self.layer.running_mean:
            raise cannot_synchronise(self.name, f"{type(self.layer).__name__} keeps statistics of its own")
        if self.layer.num_batches_tracked is not None and self.batches is not None:
            # The layer may have counted this batch already.
            self.layer.num_batches_tracked.copy_(self.batches)
            self.batches += 1
        return self.normalise(x, kwargs["weight"], kwargs["bias"])
