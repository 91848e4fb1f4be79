"""Lets one wrapped model call another, as a generator calls its discriminator.

Gradients flow through the nested model to its caller, and the nested model's own parameters get none.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from zerotrain.engine.gating.gates import requiring_grad
from zerotrain.engine.gating.lockstep import Lockstep
from zerotrain.engine.gating.proxy import ParameterProxy, ParameterTable
from zerotrain.engine.gating.registry import registry
from zerotrain.errors import InputError
from zerotrain.runtime.mesh.mesh import RankGroup
from zerotrain.torch_internals import parameter_table

Weights = dict[str, torch.Tensor]

_WAY_OUT = (
    "Each parameter belongs to one engine. Close the earlier engine and build the model anew, "
    "or keep the other model out of this one's modules, as in self.others = [other]."
)


def is_nested(lockstep: Lockstep) -> bool:
    """Whether the pass that is running is another engine's."""
    return bool(registry.running) and registry.running[-1].lockstep is not lockstep


def is_held(model: nn.Module) -> bool:
    """Whether an engine that is still open has any of its parameters."""
    held = {id(parameter) for engine in registry.engines.values() for parameter in engine._held.values()}
    return any(id(parameter) in held for parameter in model.parameters())


def check_unsharded(model: nn.Module) -> None:
    for name, module in model.named_modules():
        is_gated = isinstance(parameter_table(module), ParameterTable)
        if is_gated or any(isinstance(parameter, ParameterProxy) for parameter in module.parameters(recurse=False)):
            raise InputError(f"Another engine has sharded the weights of {name or 'this model'}. {_WAY_OUT}")


class NestedEngine:
    """One wrapped model, as the others in the process see it. `gather` gives its weights if they are sharded."""

    def __init__(self, lockstep: Lockstep, gather: Callable[[], Weights] | None) -> None:
        self.lockstep = lockstep
        self._gather = gather
        self._serial = next(registry.serials)
        self._held: dict[str, torch.Tensor] = {}
        # A parameter that a later engine has taken.
        self._lost: str | None = None
        # The whole weights, while another engine's step uses them.
        self._whole: Weights | None = None
        # The lockstep's number for gathering another engine's weights.
        self._call: int | None = None

    @property
    def is_lost(self) -> bool:
        """Whether a later engine has taken any of the parameters."""
        return self._lost is not None

    def claim(self, held: dict[str, torch.Tensor], parameters: Iterable[torch.Tensor]) -> None:
        """The engine takes `held`, and may move any of `parameters`. Another engine that had one is of no more use."""
        own = set(map(id, parameters))
        for other in self._others():
            shared = next((name for name, parameter in other._held.items() if id(parameter) in own), None)
            if shared:
                other._lost = shared
                other._held = {}
        self._held = held
        registry.engines[self._serial] = self
        if self._gather:
            registry.sharded.add(self._serial)

    @contextlib.contextmanager
    def running(self, last: bool) -> Iterator[None]:
        """Around each pass. After the `last` one, nothing will be replayed."""
        if self._lost:
            raise InputError(f"A later engine has taken {self._lost} from this one. {_WAY_OUT}")
        if self._call is None and registry.sharded - {self._serial}:
            self._call = self.lockstep.register(functools.partial(_gather_wanted, self.lockstep.group))
        others = self._others()
        registry.running.append(self)
        try:
            with requiring_grad((parameter for other in others for parameter in other._held.values()), False):
                yield
        finally:
            registry.running.pop()
            if last and not registry.running:
                for other in others:
                    other._whole = None

    def whole_weights(self) -> Weights | None:
        """While this model is nested in another's pass, a whole copy of its sharded weights."""
        if not is_nested(self.lockstep):
            return None
        caller = registry.running[-1]
        while self._whole is None and caller.lockstep.running:
            caller.lockstep.meet(caller._call)
            _gather_wanted(caller.lockstep.group, self._serial)
        return self._whole

    def forget_weights(self) -> None:
        """After an update, which may come while another engine's pass is open."""
        self._whole = None

    def close(self) -> None:
        registry.engines.pop(self._serial, None)
        registry.sharded.discard(self._serial)

    def _others(self) -> list["NestedEngine"]:
        return [other for other in registry.engines.values() if other is not self]


def _gather_wanted(group: RankGroup, serial: int = -1) -> None:
    """All ranks gather the weights of one engine that any of them wants."""
    engine = registry.engines[group.all_max(serial)[0]]
    engine._whole = engine._gather()
