"""Puts another trainer's checkpoint into an engine. Its optimizer may know the parameters only by their order."""

import itertools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from zerotrain.checkpoint.foreign.contents import ForeignCheckpoint, ParameterState, SavedGroup
from zerotrain.checkpoint.snapshot import WEIGHT
from zerotrain.checkpoint.sources import TensorSource
from zerotrain.engine.optim.rule import TENSOR
from zerotrain.engine.state import loading
from zerotrain.engine.state.state import State
from zerotrain.errors import InputError
from zerotrain.utils.phrases import some
from zerotrain.weights.stored import Stored

log = logging.getLogger(__name__)

# transformers' Trainer gives no decay to these, and to nn.LayerNorm.
_WITHOUT_DECAY = re.compile(r"bias|layernorm|rmsnorm|(?:^|\.)norm(?:$|\.)|_norm(?:$|\.)")
# Of more groups, only the given order is tried.
_MOST_TO_REORDER = 4
# The settings that decide an update. The others only choose among a class's kernels.
SETTINGS = ("lr", "initial_lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "amsgrad")

Names = list[list[str]]


@dataclass
class SavedOptimizer:
    """The state of each of the model's parameters, and its group's settings. It serves as a `StateSource`."""

    states: dict[str, ParameterState]
    settings: dict[str, dict[str, Any]]

    def optimizer(self, name: str) -> Any:
        state = {key: value for key, value in self.states.get(name, {}).items() if key != WEIGHT}
        tensors = self.kinds(name)
        return {"state": {key: {TENSOR: key} if key in tensors else state[key] for key in state}} if state else None

    def kinds(self, name: str) -> list[str]:
        return [key for key, value in self.states.get(name, {}).items() if isinstance(value, Stored)]

    def shape(self, name: str, kind: str) -> tuple[int, ...]:
        return self.states[name][kind].shape

    def read(self, name: str, kind: str, start: int, stop: int) -> torch.Tensor:
        return self.states[name][kind].span(start, stop)


@dataclass
class Matched:
    """A checkpoint whose weights and optimizer fit the model."""

    checkpoint: ForeignCheckpoint
    weights: TensorSource
    match: loading.Match
    optimizer: SavedOptimizer


def match(state: State, checkpoint: ForeignCheckpoint) -> Matched:
    """It changes nothing."""
    state.rules.follow_built()
    weights, fit = loading.match_weights(state, checkpoint.weights, strict=True, needs_frozen=False)
    if fit.differences():
        raise InputError(
            f"Cannot resume from {checkpoint.path}: it is of another model.{fit.naming.remark()}{fit.differences()}\n"
            "Use --finetune to take only the weights that match."
        )
    # The optimizer may know a tied weight by any of its names.
    own_names = {
        weights.keys[alias]: name
        for name, entry in state.entries.items()
        for alias in (name, *entry.aliases)
        if alias in weights.keys
    }
    optimizer = find_parameters(state, checkpoint.groups, checkpoint.path, own_names, checkpoint.has_trainers_groups)
    return Matched(checkpoint, weights, fit, optimizer)


def load(state: State, matched: Matched) -> None:
    checkpoint = matched.checkpoint
    optimizer = matched.optimizer
    loading.check_optimizer_state(state, optimizer, _trained(state, optimizer), checkpoint.path)
    state.masks = {}
    loading.take_matched(state, matched.weights, matched.match)
    masters = [name for name, own in optimizer.states.items() if WEIGHT in own]
    if masters:
        state.placement.changing(masters)
        pieces = state.pieces()
        for name in masters:
            piece = pieces[name]
            state.placement.storage.write(piece.weight, optimizer.read(name, WEIGHT, piece.start, piece.stop))
        state.refresh()
    load_optimizer(state, optimizer, checkpoint.path)
    state.updates = checkpoint.step - checkpoint.skipped
    state.loss_scale.load(checkpoint.loss_scale)
    left_behind = list(checkpoint.left_behind)
    saved_name = matched.match.found[min(state.trainable())]
    if not masters and matched.weights.read(saved_name, WEIGHT, 0, 0).itemsize < 4:
        left_behind.append("any fp32 master weights, since it has its weights in half precision")
    not_saved = state.placement.originals.keys() - matched.match.found.keys()
    if not_saved:
        left_behind.append(f"{len(not_saved)} frozen weights, which stay as the model was built")
    new = state.trainable() - optimizer.settings.keys()
    if new:
        left_behind.append(f"any state for {some(sorted(new))}, which its optimizer did not have")
    log.warning(
        f"{checkpoint.trainer} wrote {checkpoint.path}, at step {checkpoint.step}. Its weights and its optimizer's "
        f"state go on. These are not carried over: {'; '.join(left_behind)}."
    )


def load_optimizer(state: State, optimizer: SavedOptimizer, origin: object) -> None:
    loading.check_optimizer_state(state, optimizer, _trained(state, optimizer), origin)
    for rule in state.rules.all():
        rule.clear()
    pieces = state.pieces()
    for name, rule in state.rules.of.items():
        if optimizer.optimizer(name) is not None:
            rule.load(name, pieces[name], optimizer)


def settings_by_group(state: State, optimizer: SavedOptimizer, origin: object) -> list[dict[str, Any]]:
    """For each of the engine's groups, the saved values of its settings, as `load_state_dict` would give them."""
    by_group = []
    for i, group in enumerate(state.rules.groups):
        saved = [optimizer.settings[name] for name in group.names if name in optimizer.settings]
        # torch's schedulers keep their own values in the groups.
        keys = [key for key in SETTINGS if key in group.settings or key == "initial_lr"]
        values = [{key: settings[key] for key in keys if key in settings} for settings in saved]
        differing = [key for key in keys if len({repr(own.get(key)) for own in values}) > 1]
        if differing:
            raise InputError(
                f"The parameters of the optimizer's group {i} had different values of {differing[0]} in {origin}. "
                "Give the optimizer the groups that it was trained with."
            )
        by_group.append(values[0] if values else {})
    return by_group


def find_parameters(
    state: State,
    groups: Sequence[SavedGroup],
    origin: object,
    own_names: Mapping[str, str],
    are_the_trainers: bool = False,
) -> SavedOptimizer:
    """`own_names` has the model's name for each saved one."""
    optimizer = SavedOptimizer({}, {})
    if all(group.by_name is not None for group in groups):
        found = [_renamed(group.by_name or {}, own_names, origin) for group in groups]
    else:
        found = _by_order(state, groups, origin, are_the_trainers)
    for group, states in zip(groups, found, strict=True):
        optimizer.states |= states
        optimizer.settings |= dict.fromkeys(states, group.settings)
    return optimizer


def _trained(state: State, optimizer: SavedOptimizer) -> set[str]:
    return {name for name in state.rules.of if optimizer.optimizer(name) is not None}


def _renamed(
    states: Mapping[str, ParameterState], own_names: Mapping[str, str], origin: object
) -> dict[str, ParameterState]:
    strangers = sorted(states.keys() - own_names.keys())
    if strangers:
        raise InputError(f"The optimizer of {origin} has {some(strangers)}, and the model does not.")
    return {own_names[name]: state for name, state in states.items()}


def _by_order(
    state: State, groups: Sequence[SavedGroup], origin: object, are_the_trainers: bool
) -> list[dict[str, ParameterState]]:
    """The first kind of guess that fits counts, and no other of its kind may fit as well."""
    shapes = {name: tuple(parameter.shape) for name, parameter in state.placement.parameters.items()}
    for guesses in _guesses(state, are_the_trainers):
        fitting = {}
        for names in guesses:
            names = list(filter(None, names))
            if len(names) != len(groups):
                continue
            states = [group.states_of([shapes[name] for name in own]) for group, own in zip(groups, names, strict=True)]
            if None not in states:
                pairs = zip(names, states, strict=True)
                fitting[repr(names)] = [dict(zip(own, found or (), strict=True)) for own, found in pairs]
        if len(fitting) == 1:
            return next(iter(fitting.values()))
        if fitting:
            break
    sizes = " and ".join(str(len(group.by_place)) if group.by_place else "some" for group in groups)
    raise InputError(
        f"The optimizer of {origin} has groups of {sizes} parameters and no names, and it is not clear which of the "
        "model's those are. Freeze the same parameters, and give the optimizer itself, built with the same groups."
    )


def _guesses(state: State, are_the_trainers: bool) -> Iterator[list[Names]]:
    """Each may be with the frozen parameters or without."""
    parameters = state.placement.parameters

    def either(*guesses: Names) -> list[Names]:
        unfrozen = [[[name for name in own if parameters[name].requires_grad] for own in names] for names in guesses]
        return [*unfrozen, *guesses]

    def split(is_second: Any) -> Names:
        return [[name for name in parameters if bool(is_second(name)) == second] for second in (False, True)]

    in_norms = {
        f"{prefix}.{name}"
        for prefix, module in state.model.named_modules()
        if isinstance(module, nn.LayerNorm)
        for name, _ in module.named_parameters()
    }
    as_the_trainer = split(lambda name: name in in_norms or _WITHOUT_DECAY.search(name.lower()))
    own = [group.names for group in state.rules.groups if group.names]
    if are_the_trainers:
        yield either(as_the_trainer)
    if state.rules.config.built or len(own) > _MOST_TO_REORDER:
        yield either(own)
    else:
        yield either(*map(list, itertools.permutations(own)))
    by_axes = split(lambda name: parameters[name].ndim < 2)
    yield either([list(parameters)], as_the_trainer, as_the_trainer[::-1], by_axes, by_axes[::-1])
