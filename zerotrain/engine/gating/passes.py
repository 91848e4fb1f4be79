"""Runs the user's model inside the one gate of an engine that keeps whole parameters."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from zerotrain.engine.gating import refusals
from zerotrain.engine.gating.gates import Close, Gate, fix_priority, requiring_grad
from zerotrain.engine.gating.graph import Edge, Graph
from zerotrain.engine.gating.nested import NestedEngine
from zerotrain.runtime import devices
from zerotrain.runtime.mesh.mesh import RankGroup
from zerotrain.torch_internals import backward_pass_id, parameter_table, sequence_number, set_sequence_number

Work = Callable[[], Any]


class WholePasses:
    """The model computes with the very tensors that the engine holds."""

    def __init__(self, model: nn.Module, originals: dict[str, nn.Parameter], nested: NestedEngine) -> None:
        self.model = model
        self.originals = originals
        self.nested = nested
        self.lockstep = nested.lockstep
        self.root = Gate("", {})
        # The parameters that the last training pass's loss depends on.
        self.used: set[str] = set()
        self._names = {id(original): name for name, original in originals.items()}
        self._handles: list[Any] = []
        # Autograd's number for the engine's backward pass.
        self._task: int | None = None

    def hold(self, names: list[str], trainable: set[str]) -> None:
        """Make new gates, for an engine that will take these parameters."""
        self.close()
        self.root = Gate("", {name: self.originals[name] for name in names})
        # These come before the engine's own hooks.
        with requiring_grad(self.root.own().values(), True):
            self._handles = [p.register_post_accumulate_grad_hook(self._arrived) for p in self.root.own().values()]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """The engine waits for a gradient of each parameter. A module that is replayed must still see its flags."""
        frozen = [parameter for parameter in self.root.own().values() if not parameter.requires_grad]
        with _frozen_views(self.model, frozen), requiring_grad(frozen, True):
            yield

    def train(self, enter: Callable[[torch.Tensor], torch.Tensor], loss_of: Work) -> torch.Tensor:
        """The loss, ready for the engine's backward. `enter` is the engine's way of calling the root gate."""
        with self._running(training=True):
            self.root.body = functools.partial(self._training_body, loss_of)
            return enter(torch.zeros((), device=devices.current(), requires_grad=True))

    def infer(self, enter: Callable[[torch.Tensor], torch.Tensor], work: Work) -> Any:
        with self._running(training=False):
            return work()

    def used_by(self, loss: torch.Tensor) -> set[str]:
        return self._leaves_of(Graph(loss))

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        self.lockstep.finish()
        return list(map(bool, self.lockstep.group.all_max(*flags)))

    def start_over(self) -> None:
        self.lockstep.begin(training=True)

    def _leaves_of(self, graph: Graph) -> set[str]:
        return {self._names[key] for _, leaf, _ in graph.used if (key := id(leaf.variable)) in self._names}

    def _training_body(self, loss_of: Work, token: torch.Tensor) -> torch.Tensor:
        token = token.clone()
        self.lockstep.token = token
        parameters = list(self.root.own().values())
        loss = loss_of()
        self.lockstep.finish()
        graph = Graph(loss, self.lockstep.token)
        self.used = self._leaves_of(graph)
        with requiring_grad(parameters, True):
            last = settle_order(self.lockstep.group, parameters, graph, token)
        loss = Close.apply(None, loss, self.lockstep.token, last)
        loss.register_hook(self._note_task)
        return loss

    def _note_task(self, _gradient: torch.Tensor) -> None:
        self._task = backward_pass_id()

    def _arrived(self, parameter: Any) -> None:
        if backward_pass_id() != self._task:
            refusals.inner_backward(self._names[id(parameter)])
        if parameter.grad is None:
            # An autograd function has returned None. The engines count on every rank's gradients in one order.
            self.used.discard(self._names[id(parameter)])
            parameter.grad = torch.zeros_like(parameter)
        elif parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()

    @contextlib.contextmanager
    def _running(self, training: bool) -> Iterator[None]:
        self.lockstep.begin(training)
        self.root.upcoming = []
        try:
            # The model's own torch.autograd.grad may open gates, whose nodes must be numbered by this thread.
            with torch.set_grad_enabled(training), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            self.lockstep.running = False
            self.lockstep.token = self.lockstep.token.detach()


@contextlib.contextmanager
def _frozen_views(model: nn.Module, parameters: list[nn.Parameter]) -> Iterator[None]:
    """Inside, the model's modules have frozen views of these parameters."""
    views = {id(parameter): nn.Parameter(parameter.detach(), requires_grad=False) for parameter in parameters}
    tables = [parameter_table(module) for module in model.modules()] if views else []
    places = [(table, key, found) for table in tables for key, found in table.items() if id(found) in views]
    for table, key, found in places:
        table[key] = views[id(found)]
        vars(table[key])["_stands_for"] = found
    try:
        yield
    finally:
        for table, key, found in places:
            table[key] = found


class _Last(torch.autograd.Function):
    """Depends on `parameters`, so their gradients wait for it. Those marked unused get zeros."""

    @staticmethod
    def forward(ctx: Any, unused: list[bool], token: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.unused = [p if flag else None for p, flag in zip(parameters, unused, strict=True)]
        return token.clone()

    @staticmethod
    def backward(ctx: Any, token: torch.Tensor) -> tuple[Any, ...]:
        return None, token, *(None if p is None else torch.zeros_like(p) for p in ctx.unused)


def settle_order(group: RankGroup, parameters: Sequence[torch.Tensor], graph: Graph, token: torch.Tensor) -> Any:
    """Make every rank deliver every gradient, in one order. Return a token for the loss to depend on.

    These engines fill their buckets as gradients arrive, and assume that all ranks fill them alike.

    If `graph` yields gradients in the same order on all ranks, those flow as usual, which keeps
    the engine's overlap and its memory savings. If not, they all wait for the end of this backward pass.
    """
    arrivals = _arrivals([*graph.used, *graph.reached], {id(parameter): i for i, parameter in enumerate(parameters)})
    events = sorted([(time, i) for i, time in arrivals.items()] + [(time, -1) for time in graph.collectives])
    signature = hash(tuple(i for _, i in events)) // 2
    same_everywhere = sum(group.all_max(signature, -signature)) == 0
    held = [i for i in range(len(parameters)) if i not in arrivals or not same_everywhere]
    last = _Last.apply([i not in arrivals for i in held], token, *(parameters[i] for i in held))
    set_sequence_number(last.grad_fn, 0)
    for i, (accumulator, _) in zip(held, last.grad_fn.next_functions[1:], strict=True):
        fix_priority(accumulator, i)
    return last


def _arrivals(edges: Iterable[Edge], index: dict[int, int]) -> dict[int, int]:
    """The sequence number of each parameter's oldest use, at which its gradient is complete."""
    arrivals: dict[int, int] = {}
    for node, leaf, _ in edges:
        i = index.get(id(leaf.variable))
        if i is not None:
            fix_priority(leaf, i)
            arrivals[i] = min(sequence_number(node), arrivals.get(i, 2**64))
    return arrivals
