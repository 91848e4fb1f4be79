"""The step that every engine shares: forward, backward, and a checked update."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from zerotrain.engine.model.buffers import Buffers
from zerotrain.engine.model.losses import Losses, Objective
from zerotrain.engine.model.modes import Modes
from zerotrain.engine.sharding import gradients as shared
from zerotrain.engine.sharding.agreement import StepSettings
from zerotrain.engine.state.state import State
from zerotrain.engine.state.trainable import Usage, follow_requires_grad
from zerotrain.engine.transforms.precision import autocast
from zerotrain.engine.weighting.pooling import Totals
from zerotrain.engine.weighting.shares import Share, share_in_own_loop
from zerotrain.engine.weighting.step_loss import KeptBatch, StepLoss
from zerotrain.errors import InputError
from zerotrain.protocols.step_result import StepResult, StepUndone
from zerotrain.runtime import devices
from zerotrain.runtime.mesh import ranks
from zerotrain.tensors import means
from zerotrain.tensors.batches import to_device, to_host_at_once
from zerotrain.utils.departures import Refusal


class _Totals(NamedTuple):
    """What a rank knows of a step, or the sum of that over all ranks."""

    loss: float
    squared_norm: float
    settings_digest: float
    has_additions: float
    has_gradient_hooks: float
    wrote_weights: float
    nonfinite_buffers: float
    changed_buffers: float
    reshaped_buffers: float


class Stepping:
    def __init__(self, model: nn.Module, buffers: Buffers, state: State, modes: Modes) -> None:
        self.model = model
        self.state = state
        self.config = state.placement.config
        self.loss_scale = state.loss_scale
        self.objective = Objective()
        # What `forward` returned during the last step, on the host, so that reading it needs no wait.
        self.last_losses: list[Losses] = []
        self.last_totals: Totals = {}
        self._placement = state.placement
        self._writes = state.placement.writes
        self._buffers = buffers
        self._usage = Usage(state)
        self._loss = StepLoss(self.config.accumulate, "shares")
        self._kept: list[KeptBatch] = []
        self._pending: torch.Tensor | None = None
        self._modes = modes
        self._visible = state.placement.visible_gradients
        self._is_closed = False
        # Only there can the user's code run between the last backward pass and the update.
        self.has_own_loop = False

    def forward(self, batch: Any, share: float | Share | None = None) -> Losses:
        """Run one of the step's `accumulate` micro-batches. `share` is its part of the loss over all ranks."""
        if self._pending is not None or self._loss.is_complete:
            raise InputError(f"Call forward and backward in turn, {self.config.accumulate} times, and then step.")
        if not self._loss.losses:
            self._check_between_steps("forward")
            self._placement.structure.check()
            self._meet_if_sharded()
            self._modes.begin_step(self.state.trainable, self.state.trained)
            follow_requires_grad(self.state)
            self._usage = Usage(self.state)
            self._buffers.remember()
        if not isinstance(share, Share):
            share = share_in_own_loop(self.model, batch, share, self._loss.parts)
        if self.config.accumulate > 1:
            self._kept.append(KeptBatch(batch, share))
        return self._forward(batch, share)

    def backward(self) -> None:
        """Add the gradients of the last `forward`."""
        if self._pending is None:
            raise InputError("Call forward before backward.")
        self._visible.hide()
        self._backward()
        if not self._loss.is_complete:
            self._visible.show_partial(self._usage.unfrozen)
            return
        if self._loss.must_be_repeated:
            self._repeat()
        self._visible.show_complete(self._finish_gradients, self.loss_scale.value)

    def _forward(self, batch: Any, share: Share) -> Losses:
        device = devices.current()
        step_loss = self._loss

        def call_model() -> tuple[Losses, list[means.Mean]]:
            with autocast(self.config.precision), means.recorded(step_loss.is_split) as taken:
                output = self.model(to_device(batch, device))
            return self.objective.read(output, device, means=taken), taken

        def loss_of() -> torch.Tensor:
            losses, taken = self._modes.run(call_model, lambda found: found[0].total, self._placement.passes)
            return step_loss.add(losses, taken, share)

        last = len(step_loss.losses) + 1 == self.config.accumulate
        adapter = self._placement.adapter
        self._writes.collect()
        with self._visible.hidden(), self._usage.forward():
            self._pending = self._placement.passes.train(lambda token: adapter.forward(token, last), loss_of)
        self._writes.collect()
        self._placement.structure.check()
        step_loss.weigh(self.loss_scale.value, getattr(self.model, "depends_on_split", None))
        return step_loss.losses[-1]

    def _backward(self) -> None:
        loss = self._pending
        assert loss is not None
        self._pending = None
        # The gates rely on one queue of nodes. On a GPU, autograd would run the model's host work beside it.
        with (
            torch.autograd.set_multithreading_enabled(False),
            self._usage.backward(),
            self._placement.hooks.held_back(),
        ):
            self._placement.adapter.backward(loss, last=self._loss.is_complete)
        self._writes.mark()

    def _repeat(self) -> None:
        """Run the step's micro-batches again from the state that they found, now that all their counts are known."""
        wrote, changed = ranks.all_max(self._writes.collect(), any(kept.has_changed() for kept in self._kept))
        self._placement.adapter.discard()
        self._writes.mark()
        self._buffers.undo(with_attributes=True)
        self._usage = Usage(self.state)
        self._loss = StepLoss(self.config.accumulate, self._loss.totals)
        for kept in self._kept:
            kept.rewind_generators()
            self._forward(kept.batch, kept.share)
            self._backward()
        if wrote or changed:
            self._loss.problem = (
                "The step's micro-batches had to run twice, to learn the counts of its loss, and "
                + ("the model writes into its weights each time." if wrote else "a batch had been changed in place."),
                "Say with a loss_weight method what the loss is a mean over, or set engine.accumulate=1.",
            )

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
        if self._pending is not None or not self._loss.is_complete:
            raise InputError(f"Call forward and backward {self.config.accumulate} times before each step.")
        self.state.rules.set_rates(lr, momentum)
        groups = [group.current() for group in self.state.rules.groups]
        settings = StepSettings(groups, clip_norm=clip_norm, clip_value=clip_value)
        self._take_edited_gradients()
        step_loss = self._loss
        self._loss = step_loss.following()
        self._kept = []
        adapter = self._placement.adapter
        scale = self.loss_scale.value
        gradients = {name: part for name, part in adapter.gradients().items() if name in self._usage.unfrozen}
        shared.mask(gradients, self.state.masks)

        totals, used = self._sum_over_ranks(step_loss, gradients, settings)
        with self._undone_on(InputError):
            settings.check(totals.settings_digest)
            if totals.has_additions:
                self._placement.structure.compare_additions()
            self._check_loss(step_loss)
        with self._undone_on(Refusal):
            if totals.wrote_weights:
                self._writes.settle()

        squared_norm = totals.squared_norm
        if totals.has_gradient_hooks:
            squared_norm = shared.through_hooks(gradients, self._placement, used, self.state.masks, scale)
        norm = math.sqrt(squared_norm) / scale
        if totals.nonfinite_buffers or not math.isfinite(norm + totals.loss):
            return self._skip(gradients, totals.loss, norm, bool(totals.nonfinite_buffers))
        buffer_news = bool(totals.changed_buffers), bool(totals.reshaped_buffers)
        with self._undone_on(Refusal):
            self._buffers.check(*buffer_news)

        if clip_value:
            shared.clamp(gradients, clip_value * scale)
        self.state.update(used, gradients, min(1.0, clip_norm / (norm + 1e-6) if clip_norm else 1.0) / scale)
        del gradients
        adapter.publish()
        self._writes.mark()
        self._buffers.share(*buffer_news)
        self.state.move_buffers_average()
        self.loss_scale.after_update()
        self._visible.show_spent(used)
        return StepResult(applied=True, loss=totals.loss, grad_norm=norm)

    def _sum_over_ranks(
        self, step_loss: StepLoss, gradients: dict[str, torch.Tensor], settings: StepSettings
    ) -> tuple[_Totals, set[str]]:
        """The update's one wait for the device, and its one exchange. Also the parameters that any rank has used."""
        squared_norm = shared.sum_of_squares(gradients, self._placement.replicated)
        squared_norm, losses, values, (nonfinite, changed, reshaped) = to_host_at_once(
            (squared_norm, step_loss.losses, step_loss.values, self._buffers.inspect())
        )
        self.last_totals = step_loss.totals
        self.last_losses = step_loss.weighted(losses, values)
        own = _Totals(
            loss=sum(part.part_of_step() for part in self.last_losses),
            squared_norm=float(squared_norm),
            settings_digest=settings.digest,
            has_additions=self._placement.structure.has_unchecked_additions,
            has_gradient_hooks=bool(self._placement.hooks.names),
            wrote_weights=self._writes.collect(),
            nonfinite_buffers=any(nonfinite),
            changed_buffers=any(changed),
            reshaped_buffers=any(reshaped),
        )
        sums = ranks.all_sum(*own, *self._usage.tally())
        return _Totals(*sums[: len(own)]), self._usage.used(sums[len(own) :])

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
        if self._loss.losses or self.state.is_swapped:
            raise InputError(f"Call {method} between steps, and not inside `averaged`.")

    def _check_loss(self, step_loss: StepLoss) -> None:
        if step_loss.problem:
            self._placement.depart("split_loss", *step_loss.problem)
        if step_loss.summed_with_loss and not self.objective.patterns:
            other = step_loss.summed_with_loss
            self._placement.depart(
                "summed_entries",
                f'The model returns "loss", and beside it "{other}", which has a gradient and is no part of it.',
                f'Set train.loss=["loss"] if "{other}" is only for the log, or train.loss=["loss", "{other}"].',
            )

    @contextlib.contextmanager
    def _undone_on(self, kind: type[InputError]) -> Iterator[None]:
        """For errors that all ranks raise alike, and that leave the state whole."""
        try:
            yield
        except kind as refusal:
            self._undo()
            raise StepUndone(str(refusal)) from None

    def _undo(self) -> None:
        self._placement.adapter.discard()
        self._writes.mark()
        self._buffers.undo()
        self._visible.show_spent(self._usage.unfrozen)

    def _skip(self, gradients: dict[str, torch.Tensor], loss: float, norm: float, nonfinite: bool) -> StepResult:
        overflow = self.loss_scale.dynamic and math.isfinite(loss) and not nonfinite
        finite = to_host_at_once({name: gradient.isfinite().all() for name, gradient in gradients.items()})
        here = [name for name in gradients if not finite[name]], self._buffers.nonfinite_names() if nonfinite else []
        parameters, buffers = (set().union(*names) for names in zip(*ranks.all_gather_object(here), strict=True))
        self._undo()
        if overflow:
            self.loss_scale.after_overflow()
        return StepResult(
            False, loss, norm, overflow, [n for n in self.state.entries if n in parameters], sorted(buffers)
        )
