"""Puts a checkpoint, or weights alone, into an engine. Each rank reads only the runs that it holds."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors.torch import load_file

from zerotrain.checkpoint import extra_state
from zerotrain.checkpoint.hook_state import HOOK_FILES, join_tensors
from zerotrain.checkpoint.snapshot import EMA, MASK, WEIGHT
from zerotrain.checkpoint.sources import CheckpointSource, FileSource, Source
from zerotrain.config.patterns import uncompiled
from zerotrain.engines.entries import make_buffer, place_of
from zerotrain.engines.live import LiveSource
from zerotrain.engines.state import State
from zerotrain.errors import InputError

log = logging.getLogger(__name__)


@dataclass
class Match:
    """How a source's names and shapes meet the model's."""

    found: dict[str, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    reshaped: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    # Buffers that take the saved shape and type, and the saved names of modules' extra state.
    remade: dict[str, torch.dtype] = field(default_factory=dict)
    extra: list[str] = field(default_factory=list)

    def differences(self) -> str:
        kinds = {"only in the model": self.missing, "of another shape": self.reshaped, "only saved": self.unexpected}
        return "".join(f"\n  {len(names)} {kind}: {_some(names)}" for kind, names in kinds.items() if names)


def load_weights(state: State, source: Source, strict: bool) -> None:
    """Take weights, buffers and masks. Unless `strict`, take what matches and report the rest."""
    match = _match(state, source, strict)
    if isinstance(source, FileSource) and not match.found:
        # DDP leaves this before every name.
        source.drop_prefix("module.")
        match = _match(state, source, strict)
    if not match.found or (strict and match.differences()):
        raise InputError(f"{source.path} does not fit the model:{match.differences()}")
    if not strict:
        say = log.warning if match.differences() else log.info
        say(f"Took {len(match.found)} of {len(state.entries)} tensors from {source.path}.{match.differences()}")
    for name, dtype in match.remade.items():
        make_buffer(state.model, name, (source.shapes[name], dtype))
    take_weights(state, source, match.found)
    for name in match.extra:
        saved = source.read(name, WEIGHT, 0, math.prod(source.shapes[name])).view(source.shapes[name]).clone()
        module: Any = state.model.get_submodule(extra_state.owner(name) or "")
        module.set_extra_state(extra_state.unpack(name, saved)[1])


def load_checkpoint(state: State, source: CheckpointSource) -> dict[str, Any]:
    """Restore the engine's whole state, and return the hooks'. A refusal leaves the engine as it was."""
    manifest, placement, rules = source.manifest, state.placement, state.rules
    rules.follow_built()
    trained = {name for name in rules.covered if name in source.shapes and source.optimizer(name) is not None}
    _check_resumable(state, source, trained)
    for name, flag in manifest.requires_grad.items():
        if (name := uncompiled(name)) in placement.faces:
            placement.faces[name].requires_grad_(flag)
    for rule in rules.all():
        rule.clear()
    if not trained <= placement.trainable:
        placement.hold_blank(trained | state.trainable())
        rules.assign()
    state.masks, state.trained, state.updates = {}, trained, manifest.updates
    state.loss_scale.load(manifest.loss_scale)
    rules.idle = rules.config.idle or manifest.idle
    load_weights(state, source, strict=True)
    take_rest(state, source)
    name_of_file = next((name for name in manifest.files if name.startswith(HOOK_FILES)), None)
    return join_tensors(manifest.hooks, load_file(source.path / name_of_file) if name_of_file else {})


def take_weights(state: State, source: Source | LiveSource, saved_names: dict[str, str]) -> None:
    """Take these entries and their masks. The moving average starts over."""
    state.placement.changing(saved_names)
    for name, piece in state.pieces().items():
        if saved := saved_names.get(name):
            piece.weight.copy_(source.read(saved, WEIGHT, piece.start, piece.stop))
            if source.has(saved, MASK) and name in state.placement.faces:
                state.masks[name] = source.read(saved, MASK, piece.start, piece.stop).to(piece.weight.device, copy=True)
    if state.average:
        state.average.runs = {}
    state.refresh()


def take_rest(state: State, source: CheckpointSource | LiveSource) -> None:
    """Take the optimizer's state and the moving average."""
    pieces = state.pieces()
    for name, rule in state.rules.of.items():
        if source.optimizer(name) is not None:
            rule.load(name, pieces[name], source)
        if state.average and source.has(name, EMA):
            state.average.runs[name] = source.read(name, EMA, *pieces[name].owned()).to(pieces[name].weight.device)


def _check_resumable(state: State, source: CheckpointSource, trained: set[str]) -> None:
    advice = "Use --finetune to take only the weights that match, in a new run folder."
    if differences := _match(state, source, True).differences():
        raise InputError(f"Cannot resume from {source.path}: the model has changed.{differences}\n{advice}")
    # Format 1 says nothing of a parameter that an optimizer without state has trained.
    if source.manifest.format_version == 1 and source.manifest.updates and not trained:
        trained = state.trainable()
    lacking: dict[str, list[str]] = {}
    for group in state.rules.groups:
        for name in (name for name in group.names if name in trained):
            saved = (source.optimizer(name) or {"state": {}})["state"]
            keys = [key for key in state.rules.trial(group, name).keys if key not in saved and key != "max_exp_avg_sq"]
            lacking |= {name: [key for key in keys if key != "step"] or keys} if keys else {}
    if lacking:
        keys = list(dict.fromkeys(key for found in lacking.values() for key in found))
        raise InputError(
            f"Cannot resume from {source.path}: it has no {' and '.join(keys)} for {_some(lacking)}. "
            f"The optimizer has changed.\n{advice}"
        )


def _match(state: State, source: Source, strict: bool) -> Match:
    owners = {extra_state.owner(name) for name in state.entries} - {None}
    match = Match(extra=[name for name in source.shapes if extra_state.owner(name) in owners])
    match.remade = {name: dtype for name in source.shapes if (dtype := _new_type(state, source, name, strict))}
    match.found, known = {name: name for name in match.remade}, {*match.remade, *match.extra}
    for name, entry in state.entries.items():
        known |= {name, *entry.aliases}
        if name in match.remade or extra_state.owner(name) in map(extra_state.owner, match.extra):
            continue
        saved = next((other for other in (name, *entry.aliases) if other in source.shapes), None)
        if saved is None:
            match.missing += [] if name in state.placement.unsaved else [name]
        elif source.shapes[saved] != entry.shape:
            match.reshaped.append(f"{name} (saved {list(source.shapes[saved])}, now {list(entry.shape)})")
        else:
            match.found[name] = saved
    match.unexpected = [name for name in source.shapes if name not in known]
    return match


def _new_type(state: State, source: Source, name: str, strict: bool) -> torch.dtype | None:
    """The saved type, if the model's buffer must be made anew to take what is saved.

    A checkpoint says which buffers its run has changed. Plain weights do not, and may be another model's.
    """
    module, key = place_of(state.model, name)
    if module is None or key in module._parameters or extra_state.owner(name) is not None:
        return None
    own = dict(module._buffers.items()).get(key)
    if isinstance(source, CheckpointSource):
        may_differ = source.has_changed(name) or (name in state.entries and state.entries[name].changed)
    else:
        may_differ = key in module._buffers and (strict or own is None or not own.numel())
    if not may_differ or key in module._non_persistent_buffers_set:
        return None
    dtype = source.read(name, WEIGHT, 0, 0).dtype
    if own is None or own.shape != source.shapes[name]:
        return dtype
    # Exported weights have half precision widened.
    fits = dtype == own.dtype if isinstance(source, CheckpointSource) else torch.can_cast(dtype, own.dtype)
    return None if fits else dtype


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
