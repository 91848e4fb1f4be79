"""Runs the user's model inside the gates that the engine sees."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from zerotrain.engines.model.gates import Close, Gate, Open, fix_priority, in_backward
from zerotrain.engines.model.gradient_order import settle_order
from zerotrain.engines.model.lockstep import END, Lockstep
from zerotrain.engines.model.saved_weights import saved_by_reference
from zerotrain.engines.model.units import group_parameters
from zerotrain.errors import InputError
from zerotrain.runtime import devices

Work = Callable[[], Any]


class WholePasses:
    """For engines that keep whole parameters: the model computes with the very tensors that the engine holds."""

    def __init__(self, parameters: dict[str, nn.Parameter], lockstep: Lockstep) -> None:
        self.root = Gate("", parameters)
        self.lockstep = lockstep

    def train(self, enter: Callable[[torch.Tensor], torch.Tensor], loss_of: Work) -> torch.Tensor:
        """The loss, ready for the engine's backward. `enter` is the engine's way of calling the root gate."""
        with self._running(training=True):
            self.root.body = functools.partial(self._training_body, loss_of)
            return enter(torch.zeros((), device=devices.current(), requires_grad=True))

    def infer(self, enter: Callable[[torch.Tensor], torch.Tensor], work: Work) -> Any:
        with self._running(training=False):
            return work()

    def _training_body(self, loss_of: Work, token: torch.Tensor) -> torch.Tensor:
        self.lockstep.token = token = token.clone()
        loss = loss_of()
        self.lockstep.meet(END)
        last = settle_order(list(self.root.own().values()), [loss, self.lockstep.token], token)
        return Close.apply(None, loss, self.lockstep.token, last)

    @contextlib.contextmanager
    def _running(self, training: bool) -> Iterator[None]:
        lockstep = self.lockstep
        lockstep.running, lockstep.training, lockstep.passes = True, training, lockstep.passes + 1
        try:
            with torch.set_grad_enabled(training):
                yield
        finally:
            lockstep.running, lockstep.token = False, lockstep.token.detach()


class GatheredPasses(WholePasses):
    """For engines that gather parameters as they are needed: each unit runs inside a gate of its own."""

    def __init__(
        self, model: nn.Module, parameters: dict[str, nn.Parameter], units: Sequence[str], lockstep: Lockstep
    ) -> None:
        groups = {
            unit: {name: parameters[name] for name in names if name in parameters}
            for unit, names in group_parameters(model, units).items()
        }
        super().__init__(groups.pop(""), lockstep)
        self._calls: dict[Gate, int] = {}
        self._visited: set[Gate] = set()
        for unit, group in groups.items():
            if group:
                gate, module = Gate(unit, group), model.get_submodule(unit)
                self.root.units.append(gate)
                self._calls[gate] = lockstep.register(functools.partial(self._pass_through, gate, _nothing))
                module.forward = functools.partial(self._unit_forward, gate, module.forward)
        self._homes = {name: gate for gate in self.root.all_gates() for name in gate.shapes}
        names = {id(parameter): name for name, parameter in parameters.items()}
        nan = torch.full((), torch.nan, device=devices.current())
        blanks = {name: nn.Parameter(nan.expand(p.shape), p.requires_grad) for name, p in parameters.items()}
        for module in model.modules():
            module.__dict__["_parameters"] = _Parameters(module._parameters, names, blanks, self._look_up)

    def infer(self, enter: Callable[[torch.Tensor], torch.Tensor], work: Work) -> Any:
        results = []

        def body(token: torch.Tensor) -> torch.Tensor:
            results.append(self._visit(self.root, token, work))
            return self.lockstep.token

        with self._running(training=False):
            self.root.body = body
            enter(torch.zeros((), device=devices.current()))
        return results[0]

    def _training_body(self, loss_of: Work, token: torch.Tensor) -> torch.Tensor:
        def work() -> torch.Tensor:
            self._visited.clear()
            loss = loss_of()
            self.lockstep.meet(END)
            # A unit that no rank used still owes the engine its zero gradients.
            for gate in self._calls:
                if gate not in self._visited and any(p.requires_grad for p in gate.own().values()):
                    self._pass_through(gate, _nothing)
            return loss

        loss = self._visit(self.root, token, work, meet=False)
        return Close.apply(self.root, loss, self.lockstep.token)

    def _visit(self, gate: Gate, token: torch.Tensor, work: Work, meet: bool = True) -> Any:
        """Do `work` with the parameters of `gate`, which the engine has just gathered."""
        gate.on_open(gate)
        self.lockstep.token, *weights = Open.apply(gate, token, *gate.own().values())
        opening: Any = self.lockstep.token.grad_fn
        for i, (accumulator, _) in enumerate(opening.next_functions[1:] if opening else ()):
            if accumulator is not None:
                fix_priority(accumulator, i)
        gate.visible = dict(zip(gate.shapes, weights, strict=True))
        with saved_by_reference(None if gate is self.root else opening):
            result = work()
            if meet:
                self.lockstep.meet(END)
        gate.visible = None
        gate.on_close(gate)
        return result

    def _pass_through(self, gate: Gate, work: Work) -> Any:
        # Gates are in the graph even under the model's no_grad, since a rank that stands in cannot know of it.
        work, results = torch.set_grad_enabled(torch.is_grad_enabled())(work), []

        def body(token: torch.Tensor) -> torch.Tensor:
            results.append(self._visit(gate, token, work))
            return Close.apply(gate, self.lockstep.token)

        self._visited.add(gate)
        gate.body = body
        with torch.set_grad_enabled(self.lockstep.training):
            self.lockstep.token = gate(self.lockstep.token)
        return results[0]

    def _inside(self, gate: Gate, work: Work) -> Any:
        if gate.visible is not None:
            return work()
        if in_backward():
            raise InputError(
                f"{gate.name} is recomputed in the backward pass from outside its own unit, when its weights are not "
                "gathered. Name a module around both in engine.units, or set engine.units=[]. "
                "torch.utils.checkpoint also needs use_reentrant=False."
            )
        if not self.lockstep.running:
            raise InputError(f"{gate.name} is sharded, so it runs only inside the engine's forward or predict.")
        self.lockstep.meet(self._calls[gate])
        return self._pass_through(gate, work)

    def _unit_forward(self, gate: Gate, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._inside(gate, lambda: forward(*args, **kwargs))

    def _look_up(self, name: str) -> torch.Tensor | None:
        """What the model gets for a parameter. One that is read outside its unit is gathered and copied."""
        gate: Any = self._homes[name]
        if gate.visible is not None:
            return gate.visible[name]
        if self.lockstep.running or in_backward():
            return self._inside(gate, lambda: gate.visible[name].clone())
        return None


class _Parameters(dict[str, Any]):
    """A module's `_parameters` once the engine holds the real ones. Between passes it shows NaN of the right shape."""

    def __init__(
        self, original: dict[str, Any], names: dict[int, str], blanks: dict[str, Any], look_up: Callable[[str], Any]
    ) -> None:
        super().__init__(original)
        self._names = {key: names[id(parameter)] for key, parameter in original.items() if id(parameter) in names}
        self._look_up = look_up
        self.update({key: blanks[name] for key, name in self._names.items()})

    def __getitem__(self, key: str) -> Any:
        weight = self._look_up(self._names[key]) if key in self._names else None
        return super().__getitem__(key) if weight is None else weight

    def items(self) -> Any:
        return ((key, self[key]) for key in self)

    def values(self) -> Any:
        return (self[key] for key in self)


def _nothing() -> None:
    return None
