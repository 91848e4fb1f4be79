"""Means whose counts only the model's `forward` knows, and which an engine takes over the whole step."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zerotrain.errors import InputError
from zerotrain.torch_internals import never_compiled


@dataclass(frozen=True)
class Mean:
    """One call of `global_mean`. The model is `given` a copy of the `value`, since it may add to that in place."""

    value: Tensor
    given: Tensor
    count: Tensor | float
    # Stands in for a total that has no gradient, so that the graph still shows which entries hold this mean.
    tracer: Tensor | None


class _Recording(threading.local):
    def __init__(self) -> None:
        self.means: list[Mean] | None = None
        self.evaluates = False
        # The lists of the passes that a loop of the user's own has open, by their ids. Those end in any order.
        self.in_loop: dict[int, list[Mean]] = {}


_recording = _Recording()


class _Traced(Tensor):
    """What is computed from it shows in autograd's graph, step by step: in an evaluation, and in a compiled model."""

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch.set_grad_enabled(torch.is_grad_enabled() or _recording.evaluates):
            return super().__torch_function__(func, types, args, kwargs)


def is_evaluating() -> bool:
    return _recording.evaluates


def traced(value: Tensor) -> Tensor:
    return value.as_subclass(_Traced)


def global_mean(total: Tensor | float, count: Tensor | float) -> Tensor:
    """A loss entry for `forward` to return, or a term of the loss in your own loop: `total / max(count, 1)`.

    Under an engine, `count` is summed over all ranks and micro-batches of the step, so that the gradient is that of the
    joined batch. The result may be scaled, and added to other losses.

    Args:
        total: The sum of the losses of the things in this batch.
        count: How many things those are. It may be 0.

    Example:
        errors = (predicted - boxes)[matched].abs()
        box_loss = zerotrain.global_mean(errors.sum(), matched.sum())
    """
    total = torch.as_tensor(total)
    if total.numel() != 1 or (isinstance(count, Tensor) and count.numel() != 1):
        raise InputError("global_mean takes a single total and a single count. Sum them first.")
    divisor = count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)
    value = (total / divisor).reshape(())
    if _recording.means is not None:
        return _record([_recording.means], value, count, is_traced=True)
    if _recording.in_loop and torch.is_grad_enabled():
        return _record(list(_recording.in_loop.values()), value, count, is_traced=torch.compiler.is_compiling())
    return value


@contextlib.contextmanager
def recorded_in_loop() -> Iterator[list[Mean]]:
    """Gives the means that the user's loop takes meanwhile, in the model or outside it."""
    taken: list[Mean] = []
    _recording.in_loop[id(taken)] = taken
    try:
        yield taken
    finally:
        del _recording.in_loop[id(taken)]


@contextlib.contextmanager
def recorded(enabled: bool = True) -> Iterator[list[Mean]]:
    """Gives the means that are taken inside."""
    outer = dict(vars(_recording))
    taken: list[Mean] = []
    _recording.means = taken if enabled else None
    _recording.evaluates = not torch.is_grad_enabled()
    try:
        yield taken
    finally:
        vars(_recording).update(outer)


def has_gradient(term: Tensor, means: Sequence[Mean]) -> bool:
    """For anything but the tracers of `means`."""
    tracers = {id(mean.tracer) for mean in means if mean.tracer is not None}
    if not tracers or term.grad_fn is None:
        return term.requires_grad
    pending: list[Any] = [term.grad_fn]
    while pending:
        node = pending.pop()
        if hasattr(node, "variable") and id(node.variable) not in tracers:
            return True
        pending += [source for source, _ in node.next_functions if source is not None]
    return False


@never_compiled
def _record(lists: list[list[Mean]], value: Tensor, count: Tensor | float, is_traced: bool) -> Tensor:
    if isinstance(count, Tensor) and count.requires_grad:
        raise InputError("The count of a global_mean cannot have a gradient. Detach it.")
    tracer = None
    if not value.requires_grad:
        tracer = value.detach().requires_grad_()
    with torch.enable_grad():
        if tracer is not None:
            value = tracer.clone()
        given = traced(value.clone()) if is_traced else value.clone()
    count = count.clone() if isinstance(count, Tensor) else float(count)
    for means in lists:
        means.append(Mean(value, given, count, tracer))
    return given
