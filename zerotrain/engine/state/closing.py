"""Closes an engine, and leaves the model a plain one with its trained weights.

The optimizer's state and the engine go first, so the whole weights need no more memory than the run has had. If they
would, or if the other ranks do not come, sharded parameters are left without values, and using one is an error.
"""

import contextlib
import contextvars
import enum
import gc
import math
import sys
import time
from collections.abc import Iterator

import torch

from zerotrain.engine.gating import proxy
from zerotrain.engine.gating.sharded_init import WHOLE_BYTES
from zerotrain.engine.gating.write_tracking import unmix
from zerotrain.engine.model.checks import SCALES
from zerotrain.engine.sharding.placement import Placement
from zerotrain.engine.state.state import State
from zerotrain.runtime import devices
from zerotrain.runtime.mesh.mesh import Mesh

# After an error, how long a rank waits for the others. They may be in a collective that it will never join.
_SECONDS_AFTER_AN_ERROR = 5.0
_POLL_SECONDS = 0.02


class Owner(enum.Enum):
    """Who has the model once its engine has closed."""

    # A command, which ends with its work.
    NOBODY = enum.auto()
    # A program that gave a function or a config, and may reach the model through the engine.
    BUILDER = enum.auto()
    # A program that gave the model itself, and so has had room for all of it.
    GIVER = enum.auto()


_owner = contextvars.ContextVar("owner", default=Owner.NOBODY)


@contextlib.contextmanager
def for_a_program(model: object) -> Iterator[None]:
    """The engines that are opened inside give their weights back as they close. `model` is as the user gave it."""
    token = _owner.set(Owner.GIVER if isinstance(model, torch.nn.Module) else Owner.BUILDER)
    try:
        yield
    finally:
        _owner.reset(token)


def current_owner() -> Owner:
    return _owner.get()


def close(state: State, owner: Owner) -> None:
    _release_model(state, owner)
    storage = state.placement.storage
    if storage.file:
        state.masks = {}
        storage.close()
        # The engines are full of cycles, and a later engine may need the file's space.
        gc.collect()


def _release_model(state: State, owner: Owner) -> None:
    placement = state.placement
    sharded = state.sharded
    if sharded.nested.is_lost:
        # The parameters are a later engine's now.
        sharded.close()
        return
    whole_bytes = _bytes_of(state, set(placement.spans))
    has_room = whole_bytes <= max(_bytes_held(state), WHOLE_BYTES)
    is_wanted = owner is Owner.GIVER or (owner is Owner.BUILDER and (has_room or not placement.gathers))
    masters_are_apart = placement.gathers or placement.config.half_weights

    for rule in state.rules.all():
        rule.clear()
    if state.average:
        state.average.values = {}
    pieces = _own_pieces(state) if is_wanted and masters_are_apart else {}
    pieces_came = bool(pieces)
    sharded.close()
    sharded.as_built.restore()
    _restore_parameters(placement)
    if pieces_came and whole_bytes > WHOLE_BYTES:
        # The engines are full of cycles.
        gc.collect()

    device = placement.storage.whole_weights(has_room) if pieces_came else devices.current()
    for name in placement.spans:
        original = placement.originals[name]
        if name in pieces:
            whole = placement.joined({name: pieces.pop(name)})[name]
            unmix(original)
            original.data = whole.to(device)
        elif placement.gathers:
            proxy.leave_without_weights(original, name)
        elif is_wanted:
            original.data = original.data.float()
    if is_wanted:
        _match_frozen_weights(state)
    if device != devices.current():
        state.model.to(device)
    if pieces_came or not placement.gathers:
        sharded.views.release()


def _match_frozen_weights(state: State) -> None:
    """A model that was built in half precision has trained in fp32, and must be of one type again."""
    placement = state.placement
    if not placement.built_in_half <= placement.narrow.keys():
        for name, dtype in placement.narrow.items():
            if dtype.is_floating_point and not isinstance(placement.originals[name], proxy.ParameterProxy):
                placement.originals[name].data = placement.originals[name].data.float()
    if any(name.endswith(SCALES) for name in placement.parameters):
        from zerotrain.engine.transforms import quantised

        quantised.give_back(state.model)


def _restore_parameters(placement: Placement) -> None:
    """All get their own attributes back, and those that are not proxies their own class."""
    for name, original in placement.originals.items():
        if not (placement.gathers and name in placement.spans):
            unmix(original)
            original.grad = None
        original.__dict__ = dict(placement.attributes[name])


def _bytes_of(state: State, names: set[str]) -> int:
    placement = state.placement
    return sum(placement.dtype(name).itemsize * math.prod(placement.shapes[name]) for name in names)


def _bytes_held(state: State) -> float:
    """A rank's share of the sharded weights, gradients and optimizer's state, but for what lies in a file."""
    placement = state.placement
    if placement.storage.offload.shards_file:
        return 0
    held = _bytes_of(state, set(placement.spans))
    if state.updates:
        held += _bytes_of(state, placement.trainable)
    if state.updates and not placement.storage.state_file:
        held += state.rules.saved_bytes()
    return held / placement.mesh.shard.size


def _own_pieces(state: State) -> dict[str, torch.Tensor]:
    """Copies of this rank's master weights, or nothing if the ranks cannot put them together any more."""
    placement = state.placement
    if any(len(spans) != placement.mesh.shard.size for spans in placement.spans.values()):
        # The program has ended its process group.
        return {}
    try:
        if not _all_come(placement.mesh):
            return {}
        state.sharded.writes.meet()
    except RuntimeError:
        # Another rank has died, and its own error tells why.
        return {}
    return {name: placement.storage.set_aside(piece.weight) for name, piece in placement.held_pieces().items()}


def _all_come(mesh: Mesh) -> bool:
    """It goes through the job's store, since a rank that closes after an error must not start a collective alone."""
    if mesh.world.size == 1:
        return True
    store = mesh.new_store("closing")
    if store.add("arrived", 1) == mesh.world.size:
        store.compare_set("verdict", "", "all")
    if sys.exception() is not None:
        deadline = time.monotonic() + _SECONDS_AFTER_AN_ERROR
        while not store.check(["verdict"]) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        store.compare_set("verdict", "", "some")
    # With no error here, the others are on their way, and may yet ask this rank for a weight.
    return not store.check(["verdict"]) or store.get("verdict") == b"all"
