"""BatchNorm over the samples of all ranks, on CPU and GPU, with shards of any size."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from zerotrain.engines.gating.gates import in_backward
from zerotrain.engines.gating.guests import is_guest
from zerotrain.engines.gating.lockstep import Lockstep
from zerotrain.errors import InputError
from zerotrain.runtime import devices, ranks


class _Statistics(NamedTuple):
    mean: torch.Tensor
    variance: torch.Tensor
    values: torch.Tensor
    name: str


def _other_axes(x: torch.Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


class _SyncNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: torch.Tensor, stats: _Statistics, eps: float, x: Any, weight: Any, bias: Any) -> Any:
        ctx.stats, ctx.eps, ctx.has_data = stats, eps, x is not None
        if x is None:
            return token.clone(), None
        ctx.save_for_backward(x, weight)
        return token.clone(), torch.batch_norm(x, weight, bias, stats.mean, stats.variance, False, 0.0, eps, False)

    @staticmethod
    def backward(ctx: Any, token: torch.Tensor, gradient: Any) -> tuple[Any, ...]:
        mean, variance, values, name = ctx.stats
        if torch.is_grad_enabled():
            raise InputError(
                f"{name} is a synchronised BatchNorm, which has no second derivative for create_graph=True. "
                "Use GroupNorm or LayerNorm there, or a plain BatchNorm with engine.sync_bn=False."
            )
        if not ctx.has_data:
            ranks.all_reduce(mean.new_zeros(2, len(mean)))
            return token, None, None, None, None, None
        x, weight = ctx.saved_tensors
        per_channel = (-1, *[1] * (x.dim() - 2))
        inverse_std = (variance + ctx.eps).rsqrt()
        normal = (x.float() - mean.view(per_channel)).mul_(inverse_std.view(per_channel))
        gradient = gradient.float()
        for_bias, for_weight = gradient.sum(_other_axes(x)), (gradient * normal).sum(_other_axes(x))
        shift, slope = ranks.all_reduce(torch.stack([for_bias, for_weight])) / values
        scale = inverse_std if weight is None else inverse_std * weight
        for_x = normal.mul_(-slope.view(per_channel)).add_(gradient).sub_(shift.view(per_channel))
        results = (for_x.mul_(scale.view(per_channel)).to(x.dtype), for_weight, for_bias)
        return (
            token,
            None,
            None,
            *(r if need else None for r, need in zip(results, ctx.needs_input_grad[3:], strict=True)),
        )


SYNC_NODE = _SyncNorm.__name__ + "Backward"


class _Synchronised:
    """The `forward` of one BatchNorm layer."""

    def __init__(self, name: str, layer: _BatchNorm, lockstep: Lockstep) -> None:
        self.name, self.layer, self.lockstep = name, layer, lockstep
        self.call = lockstep.register(self._stand_in)
        self.pass_number = self.stood_in_at = -1
        self.history: list[tuple[torch.Tensor, _Statistics]] = []

    @torch._disable_dynamo
    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        alone = ranks.size() == 1 and x.numel() > self.layer.num_features
        if self.layer.training and not alone and is_guest(self.lockstep):
            raise InputError(
                f"{self.name} is a synchronised BatchNorm in another engine's pass, where it cannot see the whole "
                "batch. Put it in eval mode for that pass, or wrap its model with sync_bn=False."
            )
        if alone or not self.layer.training or not (self.lockstep.running or in_backward()):
            # SyncBatchNorm's own refuses a CPU.
            return _BatchNorm.forward(self.layer, x)
        if in_backward():
            return self._normalise(self.lockstep.token.detach().requires_grad_(), self._remembered(x), x)[1]
        self.lockstep.meet(self.call)
        if self.stood_in_at == self.lockstep.passes:
            raise InputError(
                f"engine.sync_bn: ranks reached {self.name} at different times, so it cannot see the whole batch. "
                "Create the model's branches before the layers that follow them, or set engine.sync_bn=False."
            )
        if self.pass_number != self.lockstep.passes:
            self.pass_number, self.history = self.lockstep.passes, []
        local = self._local_row(x)
        self.history.append((local, self._exchange(local)))
        self.lockstep.token, output = self._normalise(self.lockstep.token, self.history[-1][1], x)
        return output

    def _stand_in(self) -> None:
        self.stood_in_at = self.lockstep.passes
        stats = self._exchange(self._local_row(None))
        with torch.set_grad_enabled(self.lockstep.training):
            self.lockstep.token = _SyncNorm.apply(self.lockstep.token, stats, self.layer.eps, None, None, None)[0]

    def _normalise(self, token: torch.Tensor, stats: _Statistics, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tracked = torch.is_grad_enabled()
        inputs = [t if t is None or tracked else t.detach() for t in (x, self.layer.weight, self.layer.bias)]
        with torch.set_grad_enabled(self.lockstep.training):
            token, output = _SyncNorm.apply(token, stats, self.layer.eps, *inputs)
        return token, output if tracked else output.detach()

    def _remembered(self, x: torch.Tensor) -> _Statistics:
        """A replay must not communicate. Of this pass's calls, take the one that had this input."""
        if len(self.history) == 1:
            return self.history[0][1]
        local = self._local_row(x)
        return min(self.history, key=lambda call: float((call[0] - local).abs().sum()))[1]

    @torch.no_grad()
    def _local_row(self, x: torch.Tensor | None) -> torch.Tensor:
        """Mean, variance and count of this rank's values, per channel."""
        if x is None or x.numel() == 0:
            return torch.zeros(3, self.layer.num_features, dtype=torch.float64, device=devices.current())
        variance, mean = torch.var_mean(x.float(), _other_axes(x), correction=0)
        return torch.stack([mean.double(), variance.double(), torch.full_like(mean.double(), x.numel() / len(mean))])

    @torch.no_grad()
    def _exchange(self, local: torch.Tensor) -> _Statistics:
        means, variances, counts = ranks.all_gather(local).unbind(1)
        values = counts.sum(0)
        shares = counts / values.clamp(min=1)
        mean = (shares * means).sum(0)
        variance = (shares * (variances + (means - mean) ** 2)).sum(0)
        layer = self.layer
        if layer.running_mean is not None and layer.running_var is not None and layer.num_batches_tracked is not None:
            layer.num_batches_tracked += 1
            # Fewer than two values say nothing of the variance.
            rate = (values > 1).float() * (1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum)
            layer.running_mean.lerp_(mean.float(), rate)
            layer.running_var.lerp_((variance * values / (values - 1).clamp(min=1)).float(), rate)
        return _Statistics(mean.float(), variance.float(), values.clamp(min=1).float(), self.name)


def synchronise_norms(model: nn.Module, lockstep: Lockstep, everywhere: bool) -> set[nn.Module]:
    """Synchronise all BatchNorm layers, or else only the model's own SyncBatchNorm. Return those layers."""
    layers: set[nn.Module] = set()
    for name, layer in model.named_modules():
        if isinstance(layer, _BatchNorm if everywhere else nn.SyncBatchNorm):
            if type(layer).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
                raise InputError(
                    f"engine.sync_bn cannot synchronise {name}: {type(layer).__name__} has a forward of its own. "
                    "Use torch's BatchNorm there, or set engine.sync_bn=False."
                )
            layer.forward = _Synchronised(name, layer, lockstep)  # type: ignore[method-assign, assignment]
            layers.add(layer)
    return layers
