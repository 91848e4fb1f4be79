"""Follows `requires_grad` as torch would: which parameters an engine must hold, and which a step has used."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace

from zerotrain.checkpoint.snapshot import EMA, WEIGHT
from zerotrain.engine.gating.gates import requiring_grad
from zerotrain.engine.model.checks import check_frozen
from zerotrain.engine.state.loading import LiveSource, take_rest, take_weights
from zerotrain.engine.state.state import State
from zerotrain.errors import InputError
from zerotrain.runtime.mesh import ranks

_WHEN = "Change requires_grad between steps: in set_epoch, in a hook, or in your own loop."


def follow_requires_grad(state: State) -> None:
    """As a step begins, start the engine anew if it lacks a parameter that now trains, or has one that never did."""
    state.rules.follow_built()
    placement = state.placement
    check_frozen(placement.too_wide)
    if len(state.trained) < len(placement.originals):
        needed = state.trainable() | state.trained
        if ranks.all_max(bool(needed) and needed != placement.trainable)[0]:
            _hold_anew(state, set[str]().union(*ranks.all_gather_object(needed)))
        state.trained = set(placement.trainable)


def _hold_anew(state: State, trainable: set[str]) -> None:
    """The state waits on the host. A dealt tensor's stays where it is."""
    state.placement.writes.meet()
    originals = state.placement.originals
    snapshot = state.snapshot(state.rules.states(state.pieces(), elementwise_only=True))
    slots = {
        name: {kind: replace(s, values=s.tensor().to("cpu", copy=kind == WEIGHT)) for kind, s in own.items()}
        for name, own in snapshot.slots.items()
        if name in originals or EMA in own
    }
    source = LiveSource(slots, snapshot.optimizer)
    del snapshot
    for rule in state.rules.all(elementwise_only=True):
        rule.clear()
    state.placement.hold_blank(trainable)
    state.rules.assign()
    take_weights(state, source, {name: name for name in originals})
    take_rest(state, source)


class Usage:
    """What the micro-batches of one step have used on this rank."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._placement = state.placement
        self.unfrozen: set[str] = set()
        self._used: set[str] = set()

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        placement = self._placement
        trainable = self._state.trainable()
        if late := trainable - placement.trainable:
            raise InputError(f"{min(late)} was thawed between two micro-batches of one step. {_WHEN}")
        # A gate reads the flags only as the pass begins.
        fixed = placement.originals.keys() - (trainable if placement.gathers else placement.trainable)
        with placement.nested.running(last=False), requiring_grad((placement.originals[name] for name in fixed), False):
            yield
            if late := {name for name in fixed if placement.originals[name].requires_grad}:
                raise InputError(f"{min(late)} was thawed inside the model's forward, too late for the engine. {_WHEN}")

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        placement = self._placement
        trainable = self._state.trainable() & self._placement.trainable
        self.unfrozen |= trainable
        outside = (placement.originals[name] for name in placement.originals.keys() - placement.trainable)
        with placement.nested.running(last=True), requiring_grad(outside, False), placement.passes.backward():
            yield
        self._used |= trainable if self._state.rules.idle == "zero" else trainable & placement.passes.used

    def overrule(self, has_gradient: Mapping[str, bool]) -> None:
        """The user has set these parameters' `grad`, or seen it, alike on all ranks."""
        given = {name for name, has in has_gradient.items() if has}
        self.unfrozen |= given
        self._used = (self._used - has_gradient.keys()) | given

    def tally(self) -> list[int]:
        """One number for each parameter, to be summed over the ranks and given to `used`."""
        base = ranks.size() + 1
        return [(name in self._used) + base * (name in self.unfrozen) for name in self._state.rules.of]

    def used(self, sums: list[float]) -> set[str]:
        """The parameters that any rank used."""
        size = ranks.size()
        counts = dict(zip(self._state.rules.of, sums, strict=True))
        if split := next((name for name, count in counts.items() if 0 < count // (size + 1) < size), None):
            raise InputError(f"{split} requires a gradient on some ranks only. Set requires_grad alike on all ranks.")
        return {name for name, count in counts.items() if count % (size + 1)}
