"""Lets one wrapped model call another, as a generator calls its discriminator.

The caller is the host. Gradients flow through the guest to the host, and the guest's own parameters get none.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from zerotrain.engine.gating.gates import requiring_grad
from zerotrain.engine.gating.lockstep import Lockstep
from zerotrain.engine.gating.proxy import ParameterProxy, ParameterTable
from zerotrain.errors import InputError
from zerotrain.runtime.mesh import ranks
from zerotrain.torch_internals import parameter_table

Weights = dict[str, torch.Tensor]

_WAY_OUT = (
    "Each parameter belongs to one engine. Close the earlier engine and build the model anew, "
    "or keep the other model out of this one's modules, as in self.others = [other]."
)
_serials = itertools.count()
_residents: "weakref.WeakValueDictionary[int, NestedEngine]" = weakref.WeakValueDictionary()
# Only `close` takes a serial out of this set, since the ranks collect their garbage at different times.
_sharded: set[int] = set()
_hosts: list["NestedEngine"] = []


def is_nested(lockstep: Lockstep) -> bool:
    return bool(_hosts) and _hosts[-1].lockstep is not lockstep


def is_held(model: nn.Module) -> bool:
    """Whether an engine that is still open has any of its parameters."""
    held = {id(parameter) for nested in _residents.values() for parameter in nested._held.values()}
    return any(id(parameter) in held for parameter in model.parameters())


def check_unsharded(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(parameter_table(module), ParameterTable) or any(
            isinstance(p, ParameterProxy) for p in module.parameters(False)
        ):
            raise InputError(f"Another engine has sharded the weights of {name or 'this model'}. {_WAY_OUT}")


class NestedEngine:
    """One wrapped model, as the others in the process see it. `gather` gives its weights if they are sharded."""

    def __init__(self, lockstep: Lockstep, gather: Callable[[], Weights] | None) -> None:
        self.lockstep = lockstep
        self._gather = gather
        self._serial = next(_serials)
        self._held: dict[str, torch.Tensor] = {}
        self._lost: str | None = None
        self._lent: Weights | None = None
        self._call: int | None = None

    @property
    def is_lost(self) -> bool:
        """Whether a later engine has taken any of the parameters."""
        return self._lost is not None

    def claim(self, held: dict[str, torch.Tensor], parameters: Iterable[torch.Tensor]) -> None:
        """The engine takes `held`, and may move any of `parameters`. Another engine that had one is of no more use."""
        own = set(map(id, parameters))
        for other in self._others():
            if shared := next((name for name, parameter in other._held.items() if id(parameter) in own), None):
                other._lost = shared
                other._held = {}
        self._held, _residents[self._serial] = held, self
        _sharded.update([self._serial] if self._gather else [])

    @contextlib.contextmanager
    def running(self, last: bool) -> Iterator[None]:
        """Around each pass. After the `last` one, nothing will be replayed."""
        if self._lost:
            raise InputError(f"A later engine has taken {self._lost} from this one. {_WAY_OUT}")
        if self._call is None and _sharded - {self._serial}:
            self._call = self.lockstep.register(_lend)
        others = self._others()
        _hosts.append(self)
        try:
            with requiring_grad((parameter for other in others for parameter in other._held.values()), False):
                yield
        finally:
            _hosts.pop()
            for other in others if last and not _hosts else ():
                other._lent = None

    def lent(self) -> Weights | None:
        """While this model is a guest, a whole copy of its sharded weights."""
        if not is_nested(self.lockstep):
            return None
        host = _hosts[-1]
        while self._lent is None and host.lockstep.running:
            host.lockstep.meet(host._call)
            _lend(self._serial)
        return self._lent

    def close(self) -> None:
        _residents.pop(self._serial, None)
        _sharded.discard(self._serial)

    def _others(self) -> list["NestedEngine"]:
        return [other for other in _residents.values() if other is not self]


def _lend(wanted: int = -1) -> None:
    guest = _residents[ranks.all_max(wanted)[0]]
    assert guest._gather is not None
    guest._lent = guest._gather()
