"""What the user's code finds in `p.grad`.

An engine keeps each gradient in pieces of its own, and leaves `p.grad` empty or half reduced. So between a step's last
backward pass and its update, `p.grad` is a whole copy of the step's gradient that is gathered when it is asked for.
What is done to that copy goes back into the pieces. At other times the gradient is out of reach, and using it is an
error.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NoReturn

import torch

from zerotrain.engine.gating.registry import ParameterRecord, registry
from zerotrain.engine.gating.write_tracking import ENGINES_OWN
from zerotrain.engine.sharding import agreement
from zerotrain.engine.sharding.placement import Placement
from zerotrain.errors import InputError
from zerotrain.torch_internals import FOREACH_ZERO, SHALLOW_COPY_CHECK, DisableTorchFunctionSubclass, tree_leaves

_WAY_OUT = (
    "Use it between a step's last engine.backward() and engine.step(), or in a hook from p.register_hook. "
    "The step's result has grad_norm, and clip_norm and clip_value clip."
)
# What `zero_grad` and `Module.to` do with a gradient needs none of its values.
_GIVE_THE_SAME = {"detach", "detach_", "requires_grad_", "to", "cpu", "cuda", "float"}
_WITHOUT_VALUES = {
    "__get__",
    "__set__",
    SHALLOW_COPY_CHECK,
    "size",
    "dim",
    "numel",
    "is_floating_point",
}


class _Phase(enum.Enum):
    ENGINES_TURN = "the engine's turn"
    PARTIAL = "between the micro-batches of a step, when the ranks have not joined it yet"
    COMPLETE = "complete"
    SPENT = "after the update, which has used it up"


class _OutOfReach(torch.Tensor):
    """Stands for a gradient that plain torch would have, where None would say that there is none."""

    refuse: Callable[[], NoReturn]
    clear: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        found = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        if name in ("zero_", FOREACH_ZERO):
            for gradient in found:
                gradient.clear()
            return args[0]
        if name in _GIVE_THE_SAME or func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return found[0]
        if name not in _WITHOUT_VALUES:
            found[0].refuse()
        with DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class VisibleGradients:
    def __init__(self, placement: Placement, ask_for: Callable[[str], None]) -> None:
        """`ask_for` has all ranks call `serve`, for that name or for one that another rank wants."""
        self._ask_for = ask_for
        self._placement = placement
        self._phase = _Phase.SPENT
        # The parameters that have a gradient. While it is complete, that is known only once some rank has asked.
        self._names: set[str] = set()
        self._join: Callable[[], set[str]] | None = None
        self._scale = 1.0
        self._copies: dict[str, torch.Tensor | None] = {}
        # The registry does not keep them alive.
        self._records = [self._register(name) for name in placement.originals]

    def hide(self) -> None:
        """The engine is about to use `p.grad` itself."""
        self._phase = _Phase.ENGINES_TURN

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        phase = self._phase
        self.hide()
        try:
            yield
        finally:
            self._phase = phase

    def show_spent(self, names: Collection[str]) -> None:
        self._phase = _Phase.SPENT
        self._names = set(names)

    def show_partial(self, names: Collection[str]) -> None:
        self._phase = _Phase.PARTIAL
        self._names = set(names)

    def show_complete(self, join: Callable[[], set[str]], scale: float) -> None:
        """All ranks call `join` when any first asks. It finishes the gradients, and tells which parameters have one."""
        self._phase = _Phase.COMPLETE
        self._join = join
        self._scale = scale

    def serve(self, name: str) -> None:
        """All ranks call this when one asks for a gradient. Each keeps a copy, so they can tell who has changed it."""
        if self._phase is not _Phase.COMPLETE:
            raise InputError(f"Another rank asks for {name}.grad, and this one has gone on. {_WAY_OUT}")
        with self.hidden():
            if self._join:
                join = self._join
                self._join = None
                self._names = join()
            if name not in self._copies:
                self._copies[name] = self._gathered(name) if name in self._names else None

    def take_back(self) -> Mapping[str, bool]:
        """Bring the copies to the pieces. Return for each parameter that was asked for whether it has a gradient."""
        self.hide()
        copies = self._copies
        self._copies = {}
        if not copies:
            return {}
        placement = self._placement
        given = {name: whole.detach().to_dense() for name, whole in copies.items() if whole is not None}
        differing = agreement.first_differing(placement.mesh.world, given)
        if differing:
            raise InputError(
                f"The ranks have made different changes to {differing}.grad. It is the whole batch's gradient on each, "
                "so change it alike on all of them, with the same random numbers."
            )
        for name in given:
            if name not in placement.trainable:
                raise InputError(f"{name}.grad is set, and that parameter is frozen or not in the optimizer.")
        pieces = placement.held_pieces()
        for name, own in placement.storage.in_turn(placement.adapter.gradients().items()):
            if name in given:
                own.copy_(given[name].reshape(-1)[pieces[name].start : pieces[name].stop] * self._scale)
            elif name in copies:
                own.zero_()
        return {name: name in given for name in copies}

    def _register(self, name: str) -> ParameterRecord:
        record = ParameterRecord(
            attributes=self._placement.attributes[name],
            get_gradient=functools.partial(self._get, name),
            set_gradient=functools.partial(self._set, name),
        )
        registry.parameters[id(self._placement.originals[name])] = record
        return record

    def _get(self, name: str) -> Any:
        if self._phase is _Phase.ENGINES_TURN or torch.compiler.is_compiling():
            return ENGINES_OWN
        if self._phase is _Phase.COMPLETE:
            return self._copy(name)
        return self._out_of_reach(name) if name in self._names else None

    def _set(self, name: str, gradient: torch.Tensor | None) -> Any:
        if self._phase is _Phase.ENGINES_TURN:
            return ENGINES_OWN
        if self._phase is not _Phase.COMPLETE:
            if gradient is None:
                self._clear(name)
            elif not isinstance(gradient, _OutOfReach):
                raise InputError(f"{name}.grad is set before the step's gradient is complete. {_WAY_OUT}")
            return None
        if gradient is not None and tuple(gradient.shape) != self._placement.shapes[name]:
            raise InputError(f"{name}.grad is given the shape {list(gradient.shape)}, which is not its parameter's.")
        self._copy(name)
        self._copies[name] = gradient
        return None

    def _copy(self, name: str) -> torch.Tensor | None:
        while name not in self._copies:
            self._ask_for(name)
        return self._copies[name]

    def _gathered(self, name: str) -> torch.Tensor:
        own = self._placement.adapter.gradients().get(name, torch.empty(0))
        return self._placement.joined({name: own})[name].div_(self._scale)

    def _clear(self, name: str) -> None:
        if self._phase is _Phase.PARTIAL and name in self._names:
            raise InputError(
                f"{name}.grad is cleared between the micro-batches of a step, and the engine has added it up already. "
                "Call zero_grad before a step's first backward pass, or leave it out."
            )
        self._names.discard(name)

    def _out_of_reach(self, name: str) -> _OutOfReach:
        original = self._placement.originals[name]
        when = self._phase.value

        def refuse() -> NoReturn:
            raise InputError(f"{name}.grad is used {when}. {_WAY_OUT}")

        number = torch.empty((), dtype=original.dtype, device=original.device)
        gradient = number.expand(original.shape).as_subclass(_OutOfReach)
        gradient.refuse = refuse
        gradient.clear = lambda: self._clear(name)
        return gradient
