"""Puts a checkpoint, or weights alone, into an engine. Each rank reads only the runs that it holds."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from zerotrain.checkpoint.hook_state import HOOK_FILES, join_tensors
from zerotrain.checkpoint.sources import CheckpointSource, FileSource, Source
from zerotrain.checkpoint.store import open_sound
from zerotrain.engines.engine import Engine
from zerotrain.engines.state import MASK, WEIGHT, State
from zerotrain.errors import InputError

log = logging.getLogger(__name__)


@dataclass
class Match:
    """How a source's names and shapes meet the model's."""

    found: dict[str, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    reshaped: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)

    def differences(self) -> str:
        kinds = {"only in the model": self.missing, "of another shape": self.reshaped, "only saved": self.unexpected}
        return "".join(f"\n  {len(names)} {kind}: {_some(names)}" for kind, names in kinds.items() if names)


def open_weights(path: Path) -> Source:
    """A weights file, a checkpoint, or a run folder's newest sound checkpoint."""
    if path.is_file():
        return FileSource(path)
    if not path.is_dir():
        raise InputError(f"{path} does not exist. Give a weights file, a checkpoint or a run folder.")
    if source := open_sound(path, weights_only=True):
        return source
    if (path / "model.safetensors").is_file():
        return FileSource(path / "model.safetensors")
    raise InputError(f"{path} holds no checkpoint and no model.safetensors.")


def load_weights(state: State, source: Source, strict: bool) -> None:
    """Take weights, buffers and masks. Unless `strict`, take what matches and report the rest."""
    match = _match(state, source)
    if isinstance(source, FileSource) and not match.found:
        # DDP leaves this before every name.
        source.drop_prefix("module.")
        match = _match(state, source)
    if not match.found or (strict and match.differences()):
        raise InputError(f"{source.path} does not fit the model:{match.differences()}")
    if not strict:
        say = log.warning if match.differences() else log.info
        say(f"Took {len(match.found)} of {len(state.entries)} tensors from {source.path}.{match.differences()}")
    for name, shard in state.shards().items():
        if saved := match.found.get(name):
            weight = shard.tensors[WEIGHT]
            weight.copy_(source.read(saved, WEIGHT, shard.start, shard.stop))
            if source.has(saved, MASK) and state.entries[name].trainable:
                state.masks[name] = source.read(saved, MASK, shard.start, shard.stop).to(weight.device, copy=True)
    state.refresh()


def load_checkpoint(engine: Engine, source: CheckpointSource) -> dict[str, Any]:
    """Restore the engine's whole state, and return the hooks'."""
    state, manifest = engine.state, source.manifest
    _check_resumable(state, source)
    load_weights(state, source, strict=True)
    engine.updates = manifest.updates
    if manifest.loss_scale and engine.loss_scale.dynamic:
        engine.loss_scale.value = manifest.loss_scale["value"]
        engine.loss_scale.clean_steps = manifest.loss_scale["clean_steps"]
    if manifest.updates:
        state.create_moments(manifest.updates)
        for name, shard in state.shards().items():
            for kind in set(state.moments) & set(shard.tensors):
                # Where AMSGrad was off, the running maximum starts from the moment itself.
                saved = kind if source.has(name, kind) else kind.removeprefix("max_")
                shard.tensors[kind].copy_(source.read(name, saved, shard.start, shard.stop))
    name_of_file = next((name for name in manifest.files if name.startswith(HOOK_FILES)), None)
    return join_tensors(manifest.hooks, load_file(source.path / name_of_file) if name_of_file else {})


def _check_resumable(state: State, source: CheckpointSource) -> None:
    advice = "Use --finetune to take only the weights that match, in a new run folder."
    if differences := _match(state, source).differences():
        raise InputError(f"Cannot resume from {source.path}: the model has changed.{differences}\n{advice}")
    needed = [kind for kind in state.moments if not kind.startswith("max_")] if source.manifest.updates else []
    trainable = [name for name, entry in state.entries.items() if entry.trainable]
    if lacking := [name for name in trainable if not all(source.has(name, kind) for kind in needed)]:
        raise InputError(
            f"Cannot resume from {source.path}: it has no {' and '.join(needed)} for {_some(lacking)}. "
            f"The optimizer has changed, or these were frozen.\n{advice}"
        )


def _match(state: State, source: Source) -> Match:
    match, known = Match(), set()
    for name, entry in state.entries.items():
        known |= {name, *entry.aliases}
        saved = next((other for other in (name, *entry.aliases) if other in source.shapes), None)
        if saved is None:
            match.missing.append(name)
        elif source.shapes[saved] != entry.shape:
            match.reshaped.append(f"{name} (saved {list(source.shapes[saved])}, now {list(entry.shape)})")
        else:
            match.found[name] = saved
    match.unexpected = [name for name in source.shapes if name not in known]
    return match


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
