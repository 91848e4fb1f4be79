"""The step that every engine shares: forward, backward, and a checked update."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from zerotrain.data.batches import to_device, to_host_at_once
from zerotrain.engines import gradients as shared
from zerotrain.engines.agreement import StepSettings
from zerotrain.engines.buffers import Buffers
from zerotrain.engines.losses import Losses, Objective
from zerotrain.engines.modes import Modes
from zerotrain.engines.state import State
from zerotrain.engines.step_result import StepResult
from zerotrain.engines.thawing import Usage, follow_flags
from zerotrain.engines.transforms.precision import autocast
from zerotrain.errors import InputError
from zerotrain.runtime import devices, ranks


class Stepping:
    def __init__(self, model: nn.Module, buffers: Buffers, state: State, modes: Modes) -> None:
        self.model, self.state, self.config = model, state, state.placement.config
        self.loss_scale, self.objective = state.loss_scale, Objective()
        # What `forward` returned during the last step, on the host, so that reading it needs no wait.
        self.last_losses: list[Losses] = []
        self._placement, self._writes = state.placement, state.placement.writes
        self._buffers, self._usage = buffers, Usage(state)
        self._losses: list[tuple[Losses, float]] = []
        self._pending: torch.Tensor | None = None
        self._modes = modes
        self._visible = state.placement.visible_gradients
        self._is_closed = False
        # Only there can the user's code run between the last backward pass and the update.
        self.has_own_loop = False

    def forward(self, batch: Any, share: float | None = None, *, scales: Mapping[str, float] | None = None) -> Losses:
        """Run one of the step's `accumulate` micro-batches.

        `share` is its part of the loss over all ranks, and `scales` multiply single entries of that loss.
        """
        if self._pending is not None or len(self._losses) == self.config.accumulate:
            raise InputError(f"Call forward and backward in turn, {self.config.accumulate} times, and then step.")
        if not self._losses:
            self._check_between_steps("forward")
            self._placement.structure.check()
            self._meet_if_sharded()
            self._modes.begin_step(self.state.trainable, self.state.trained)
            follow_flags(self.state)
            self._usage = Usage(self.state)
            self._buffers.remember()
        device = devices.current()
        weight = 1 / self.config.accumulate if share is None else share * ranks.size()
        found: list[Losses] = []

        def call_model() -> Losses:
            with autocast(self.config.precision):
                output = self.model(to_device(batch, device))
            return self.objective.read(output, device, scales=scales)

        def loss_of() -> torch.Tensor:
            losses = self._modes.run(call_model, lambda losses: losses.total, self._placement.passes)
            found.append(losses.detached())
            # A mean over nothing may well be NaN.
            return losses.total * (weight * self.loss_scale.value) if weight else torch.zeros((), device=device)

        last, adapter = len(self._losses) + 1 == self.config.accumulate, self._placement.adapter
        self._writes.collect()
        with self._visible.hidden(), self._usage.forward():
            self._pending = self._placement.passes.train(lambda token: adapter.forward(token, last), loss_of)
        self._writes.collect()
        self._placement.structure.check()
        self._losses.append((found[0], weight / ranks.size()))
        return found[0]

    def backward(self) -> None:
        """Add the gradients of the last `forward`."""
        if self._pending is None:
            raise InputError("Call forward before backward.")
        loss, self._pending = self._pending, None
        self._visible.hide()
        # The gates rely on one queue of nodes. On a GPU, autograd would run the model's host work beside it.
        with (
            torch.autograd.set_multithreading_enabled(False),
            self._usage.backward(),
            self._placement.hooks.held_back(),
        ):
            self._placement.adapter.backward(loss, last=len(self._losses) == self.config.accumulate)
        self._writes.mark()
        if len(self._losses) == self.config.accumulate:
            self._visible.show_complete(self._finish_gradients, self.loss_scale.value)
        else:
            self._visible.show_partial(self._usage.flagged)

    def step(
        self,
        lr: float | Sequence[float] | None = None,
        *,
        momentum: float | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> StepResult:
        """Update the weights, unless any rank's loss, gradient or buffer is not finite.

        `lr` is a rate for each group, or a new main rate that all groups follow in proportion. It stays until changed.
        """
        if self._pending is not None or len(self._losses) != self.config.accumulate:
            raise InputError(f"Call forward and backward {self.config.accumulate} times before each step.")
        self.state.rules.set_rates(lr, momentum)
        groups = [group.current() for group in self.state.rules.groups]
        settings = StepSettings(groups, clip_norm=clip_norm, clip_value=clip_value)
        self._take_edited_gradients()
        (losses, shares), self._losses = zip(*self._losses, strict=True), []
        adapter, scale = self._placement.adapter, self.loss_scale.value
        gradients = {name: part for name, part in adapter.gradients().items() if name in self._usage.flagged}
        shared.mask(gradients, self.state.masks)
        # The step's one wait for the device.
        own_squares, self.last_losses, flags = to_host_at_once(
            (shared.sum_of_squares(gradients, self._placement.replicated), list(losses), self._buffers.inspect())
        )
        own_loss = sum(float(part.total) * share for part, share in zip(self.last_losses, shares, strict=True) if share)
        own = float(own_squares), own_loss, self._writes.collect(), bool(self._placement.hooks.names), *map(any, flags)
        news = settings.digest, self._placement.structure.has_unchecked_newcomers
        totals = ranks.all_sum(*news, *own, *self._usage.tally())
        digests, newcomers, squares, loss, wrote, hooked, spoilt, changed, reshaped, *tallies = totals
        settings.check(digests)
        if newcomers:
            self._placement.structure.compare_newcomers()
        used = self._usage.used(tallies)
        if wrote:
            self._writes.settle()
        if hooked:
            squares = shared.through_hooks(gradients, self._placement, used, self.state.masks, scale)
        norm = math.sqrt(squares) / scale
        if spoilt or not math.isfinite(norm + loss):
            return self._skip(gradients, loss, norm, bool(spoilt))
        if clip_value:
            shared.clamp(gradients, clip_value * scale)
        self.state.update(used, gradients, min(1.0, clip_norm / (norm + 1e-6) if clip_norm else 1.0) / scale)
        del gradients
        adapter.publish()
        self._writes.mark()
        self._buffers.share(bool(changed), bool(reshaped))
        self.state.move_buffers_average()
        self.loss_scale.after_update()
        self._visible.show_spent(used)
        return StepResult(applied=True, loss=loss, grad_norm=norm)

    def _meet_if_sharded(self) -> None:
        if self._placement.gathers:
            self._writes.meet()

    def _finish_gradients(self) -> set[str]:
        """For the user's `p.grad`: run the hooks on gradients now, and tell which parameters any rank has used."""
        hooks = self._placement.hooks
        hooked, *tallies = ranks.all_sum(bool(hooks.names), *self._usage.tally())
        used = self._usage.used(tallies)
        if hooked:
            gradients = self._placement.adapter.gradients()
            shared.through_hooks(gradients, self._placement, used, self.state.masks, self.loss_scale.value)
            hooks.names = set()
        return used

    def _take_edited_gradients(self) -> None:
        if self.has_own_loop:
            # Another rank may still be asking for a gradient.
            self._writes.meet()
        self._usage.overrule(self._visible.take_back())

    def _check_open(self) -> None:
        if self._is_closed:
            raise InputError("This engine is closed. Use the model itself, or give it to zerotrain.wrap again.")

    def _check_between_steps(self, method: str) -> None:
        self._check_open()
        if self._losses or self.state.is_swapped:
            raise InputError(f"Call {method} between steps, and not inside `averaged`.")

    def _skip(self, gradients: dict[str, torch.Tensor], loss: float, norm: float, spoilt: bool) -> StepResult:
        overflow = self.loss_scale.dynamic and math.isfinite(loss) and not spoilt
        finite = to_host_at_once({name: gradient.isfinite().all() for name, gradient in gradients.items()})
        here = [name for name in gradients if not finite[name]], self._buffers.spoilt_names() if spoilt else []
        parameters, buffers = (set().union(*names) for names in zip(*ranks.all_gather_object(here), strict=True))
        self._placement.adapter.discard()
        self._writes.mark()
        self._buffers.undo()
        self._visible.show_spent(self._usage.flagged)
        if overflow:
            self.loss_scale.after_overflow()
        return StepResult(
            False, loss, norm, overflow, [n for n in self.state.entries if n in parameters], sorted(buffers)
        )
