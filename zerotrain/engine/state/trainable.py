"""Follows `requires_grad` as torch would: which parameters an engine must hold, and which a step has used."""

import contextlib
from collections.abc import Iterator

from zerotrain.engine.gating.gates import requiring_grad
from zerotrain.engine.model.checks import check_frozen
from zerotrain.engine.state.loading import hold_anew
from zerotrain.engine.state.state import State
from zerotrain.errors import InputError

_WHEN = "Change requires_grad between steps: in set_epoch, in a hook, or in your own loop."


def follow_requires_grad(state: State) -> bool:
    """As a step begins, start the engine anew if it lacks a parameter that now trains, or has one that never did.

    So too if a frozen weight has outgrown its type. Return whether it was started anew.
    """
    state.rules.follow_built()
    placement = state.placement
    check_frozen(placement.too_wide)
    if len(state.trained) == len(placement.originals):
        return False
    needed = state.trainable() | state.trained
    world = placement.mesh.world
    (has_changed,) = world.all_max(bool(needed) and needed != placement.trainable)
    starts_anew = bool(has_changed or placement.outgrown)
    if starts_anew:
        hold_anew(state, world.all_union(needed) or placement.trainable)
    state.trained = set(placement.trainable)
    return starts_anew


class Usage:
    """What the micro-batches of one step have used on this rank."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._placement = state.placement
        self._sharded = state.sharded
        # The parameters that required a gradient in any backward pass, and those of them that a loss depended on.
        self.unfrozen: set[str] = set()
        self._used: set[str] = set()

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        placement = self._placement
        originals = placement.originals
        trainable = self._state.trainable()
        late = trainable - placement.trainable
        if late:
            raise InputError(f"{min(late)} was thawed between two micro-batches of one step. {_WHEN}")
        # A gate reads the flags only as the pass begins.
        fixed = originals.keys() - (trainable if placement.gathers else placement.trainable)
        with self._sharded.nested.running(last=False), requiring_grad((originals[name] for name in fixed), False):
            yield
            late = {name for name in fixed if originals[name].requires_grad}
            if late:
                raise InputError(f"{min(late)} was thawed inside the model's forward, too late for the engine. {_WHEN}")

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        placement = self._placement
        passes = self._sharded.passes
        trainable = self._state.trainable() & placement.trainable
        self.unfrozen |= trainable
        outside = (placement.originals[name] for name in placement.originals.keys() - placement.trainable)
        with self._sharded.nested.running(last=True), requiring_grad(outside, False), passes.backward():
            yield
        if self._state.rules.idle == "zero":
            self._used |= trainable
        else:
            self._used |= trainable & passes.used

    def overrule(self, with_gradient: set[str]) -> None:
        """These parameters have a `grad`, on all ranks alike, now that the user's code has set or cleared some."""
        self.unfrozen |= with_gradient
        self._used = set(with_gradient)

    def tally(self) -> list[int]:
        """One number for each parameter, to be summed over the ranks and given to `used`.

        It has two digits, in a base that no sum reaches: whether the parameter is unfrozen, and whether it was used.
        """
        base = self._placement.mesh.world.size + 1
        return [(name in self._used) + base * (name in self.unfrozen) for name in self._state.rules.of]

    def used(self, sums: list[float]) -> set[str]:
        """The parameters that any rank used."""
        size = self._placement.mesh.world.size
        used = set()
        for name, total in zip(self._state.rules.of, sums, strict=True):
            unfrozen_on, used_on = divmod(total, size + 1)
            if 0 < unfrozen_on < size:
                raise InputError(
                    f"{name} requires a gradient on some ranks only. Set requires_grad alike on all ranks."
                )
            if used_on:
                used.add(name)
        return used
