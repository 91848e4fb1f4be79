"""The step that every engine shares: forward, backward, and a checked update."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from zerotrain.config.schema import EngineConfig
from zerotrain.data.batches import to_device, to_host_at_once
from zerotrain.engines.buffers import Buffers
from zerotrain.engines.contract import Adapter
from zerotrain.engines.gating.passes import WholePasses
from zerotrain.engines.loss_scale import LossScale
from zerotrain.engines.losses import Losses, parse_losses
from zerotrain.engines.state import WEIGHT, Shard, State
from zerotrain.engines.transforms.precision import autocast
from zerotrain.errors import InputError
from zerotrain.runtime import devices, ranks

# fp32 sums lose digits over longer runs than this.
_NORM_CHUNK = 2**20


@dataclass(frozen=True)
class StepResult:
    """The same on every rank. `overflow` is a skip that only the fp16 loss scale caused."""

    applied: bool
    loss: float
    grad_norm: float
    overflow: bool = False
    nonfinite_parameters: list[str] = field(default_factory=list)
    nonfinite_buffers: list[str] = field(default_factory=list)


class Engine:
    """A model under an engine. All ranks call the same methods in the same order."""

    def __init__(
        self,
        model: nn.Module,
        config: EngineConfig,
        adapter: Adapter,
        passes: WholePasses,
        buffers: Buffers,
        state: State,
        notes: list[str],
    ) -> None:
        self.model, self.config, self.state, self.notes = model, config, state, notes
        self.loss_scale = LossScale.from_config(config)
        self.updates = 0
        self._arithmetic = devices.set_arithmetic(config.tf32, config.cudnn_benchmark)
        self._adapter, self._passes, self._buffers = adapter, passes, buffers
        self._replicated = {name for name, piece in adapter.pieces().items() if piece.replicated}
        # What `forward` returned during the last step, on the host, so that reading it needs no wait.
        self.last_losses: list[Losses] = []
        self._losses: list[tuple[Losses, float]] = []
        self._pending: torch.Tensor | None = None
        self._factor = 1.0
        adapter.optimizer.register_step_pre_hook(self._scale_gradients)

    def forward(self, batch: Any, share: float | None = None) -> Losses:
        """Run one of the step's `accumulate` micro-batches. `share` is its part of the loss over all ranks."""
        if self._pending is not None or len(self._losses) == self.config.accumulate:
            raise InputError(f"Call forward and backward in turn, {self.config.accumulate} times, and then step.")
        if not self._losses:
            self._buffers.remember()
        device = devices.current()
        weight = 1 / self.config.accumulate if share is None else share * ranks.size()
        found: list[Losses] = []

        def loss_of() -> torch.Tensor:
            with autocast(self.config.precision):
                output = self.model(to_device(batch, device))
            losses = parse_losses(output, device)
            found.append(losses.detached())
            # A mean over nothing may well be NaN.
            return losses.total * (weight * self.loss_scale.value) if weight else torch.zeros((), device=device)

        last = len(self._losses) + 1 == self.config.accumulate
        self._pending = self._passes.train(lambda token: self._adapter.forward(token, last), loss_of)
        self._losses.append((found[0], weight / ranks.size()))
        return found[0]

    def backward(self) -> None:
        """Add the gradients of the last `forward`."""
        if self._pending is None:
            raise InputError("Call forward before backward.")
        loss, self._pending = self._pending, None
        # The gates rely on one queue of nodes. On a GPU, autograd would run the model's host work beside it.
        with torch.autograd.set_multithreading_enabled(False):
            self._adapter.backward(loss, last=len(self._losses) == self.config.accumulate)

    def step(
        self,
        lr: float | None = None,
        *,
        momentum: float | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> StepResult:
        """Update the weights, unless any rank's loss, gradient or buffer is not finite. Rates stay until changed."""
        if self._pending is not None or len(self._losses) != self.config.accumulate:
            raise InputError(f"Call forward and backward {self.config.accumulate} times before each step.")
        (losses, shares), self._losses = zip(*self._losses, strict=True), []
        scale = self.loss_scale.value
        gradients = self._adapter.gradients()
        for name, alive in self.state.masks.items():
            if name in gradients:
                gradients[name].masked_fill_(~alive.to(gradients[name].device), 0)
        # The step's one wait for the device.
        own_squares, self.last_losses, flags = to_host_at_once(
            (self._sum_of_squares(gradients), list(losses), self._buffers.inspect())
        )
        own_loss = sum(float(part.total) * share for part, share in zip(self.last_losses, shares, strict=True) if share)
        squares, loss, spoilt, changed = ranks.all_sum(float(own_squares), own_loss, *map(any, flags))
        norm = math.sqrt(squares) / scale
        if spoilt or not math.isfinite(norm + loss):
            return self._skip(gradients, loss, norm, bool(spoilt))
        if clip_value:
            for gradient in gradients.values():
                limit = min(clip_value * scale, torch.finfo(gradient.dtype).max)
                gradient.clamp_(-limit, limit)
        del gradients
        self._set_rates(lr, momentum)
        if self.updates == 0:
            self.state.create_moments(0)
        self._factor = min(1.0, clip_norm / (norm + 1e-6) if clip_norm else 1.0) / scale
        self._adapter.update()
        self._buffers.share(bool(changed))
        self.loss_scale.after_update()
        self.updates += 1
        return StepResult(applied=True, loss=loss, grad_norm=norm)

    def infer(self, work: Callable[[], Any]) -> Any:
        """Call `work`, which uses the model, in eval mode with no gradients. Ranks may do different work."""

        def body() -> Any:
            with autocast(self.config.precision):
                return work()

        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            return self._passes.infer(lambda token: self._adapter.forward(token, True), body)
        finally:
            for module, mode in modes:
                module.training = mode

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The model's whole state_dict, as host copies with fp32 weights, on every rank."""
        with self.buffers_set_aside():
            tensors = self.state.read()
        return {other: tensors[name] for name, entry in self.state.entries.items() for other in (name, *entry.aliases)}

    def read_gradients(self) -> dict[str, torch.Tensor]:
        """Whole host copies of the unscaled gradients, between the last `backward` and `step`."""
        gradients, whole = self._adapter.gradients(), {}
        for name, shard in self.state.shards().items():
            if self.state.entries[name].trainable:
                part = gradients.get(name, torch.empty(0)).float() / self.loss_scale.value
                whole[name] = self.state.gather(name, Shard(shard.start, {WEIGHT: part}, shard.replicated))
        return whole

    def equalise_buffers(self) -> None:
        self._buffers.equalise()

    def buffers_set_aside(self) -> AbstractContextManager[None]:
        """For saving and evaluating, which use rank 0's buffers and must leave no trace on any rank's."""
        return self._buffers.set_aside()

    def describe(self) -> dict[str, Any]:
        """What really runs."""
        optimizer = type(self._adapter.optimizer)
        return {
            "engine": self._adapter.description,
            "optimizer": f"{optimizer.__module__}.{optimizer.__qualname__}",
            "units": [gate.name for gate in self._passes.root.all_gates()[1:]],
            "notes": self.notes,
            **self._arithmetic,
        }

    def close(self) -> None:
        self._adapter.close()

    def _sum_of_squares(self, gradients: dict[str, torch.Tensor]) -> torch.Tensor:
        """Over the gradients that this rank answers for."""
        chunks: list[torch.Tensor] = []
        for name, gradient in gradients.items():
            owned = gradient[slice(*ranks.even_share(len(gradient)))] if name in self._replicated else gradient
            chunks += owned.split(_NORM_CHUNK)
        if not chunks:
            return torch.zeros(())
        return torch.stack(torch._foreach_norm(chunks, 2, dtype=torch.float32)).double().square().sum()

    def _skip(self, gradients: dict[str, torch.Tensor], loss: float, norm: float, spoilt: bool) -> StepResult:
        overflow = self.loss_scale.dynamic and math.isfinite(loss) and not spoilt
        finite = to_host_at_once({name: gradient.isfinite().all() for name, gradient in gradients.items()})
        here = [name for name in gradients if not finite[name]], self._buffers.spoilt_names() if spoilt else []
        parameters, buffers = (set().union(*names) for names in zip(*ranks.all_gather_object(here), strict=True))
        self._adapter.discard()
        self._buffers.undo()
        if overflow:
            self.loss_scale.after_overflow()
        return StepResult(
            False, loss, norm, overflow, [n for n in self.state.entries if n in parameters], sorted(buffers)
        )

    def _set_rates(self, lr: float | None, momentum: float | None) -> None:
        for group in self._adapter.param_groups:
            if lr is not None:
                group["lr"] = lr * group["lr_scale"]
            if momentum is not None:
                group.update({"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum})

    def _scale_gradients(self, _optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._factor != 1.0:
            self._adapter.scale_gradients(self._factor, kwargs)
        return args, kwargs
