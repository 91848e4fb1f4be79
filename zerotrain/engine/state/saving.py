"""`engine.save` and `engine.load`: a checkpoint for a loop of the user's own."""

from pathlib import Path
from typing import Any

import torch

from zerotrain.checkpoint import geometry, store
from zerotrain.checkpoint.foreign.finding import open_foreign
from zerotrain.checkpoint.hook_state import split_tensors
from zerotrain.checkpoint.save import Contents, save_checkpoint
from zerotrain.checkpoint.sources import CheckpointSource
from zerotrain.engine.state import foreign
from zerotrain.engine.state.loading import load_checkpoint, read_hooks
from zerotrain.engine.state.state import State
from zerotrain.errors import InputError


def save(state: State, path: Path, extra: Any, loaders: list[Any]) -> None:
    """The rates are saved too, since they stay until they are changed, and many schedulers go on from them."""
    changed = [group.changed_settings() for group in state.rules.groups]
    tensors: dict[str, torch.Tensor] = {}
    parts = {"extra": extra, "groups": changed, "loaders": loaders}
    own = {key: split_tensors(part, tensors, key) for key, part in parts.items()}
    snapshot = state.to_save()
    contents = Contents({}, {}, own, tensors, geometry.record(state.model))
    save_checkpoint(path, snapshot, contents, group=state.placement.mesh.world)


def load(state: State, path: Path) -> tuple[Any, list[Any]]:
    """Return the `extra` and the `loaders` that were saved."""
    if store.is_foreign(path):
        return _load_foreign(state, path), []
    source = _open(path)
    groups = state.rules.groups
    by_trainer = bool(source.manifest.progress)
    state.rules.follow_built()
    if not by_trainer:
        count = len(source.manifest.hooks["groups"])
        if count != len(groups):
            raise InputError(f"{path} was saved with {count} optimizer groups, and there are now {len(groups)}.")
    own = load_checkpoint(state, source)
    if by_trainer:
        return None, []
    for group, changed in zip(groups, own["groups"], strict=True):
        group.settings.update(group.first | changed)
    return own["extra"], own.get("loaders", [])


def read_extra(path: Path) -> Any:
    """As `load` returns it."""
    if store.is_foreign(path):
        return open_foreign(path).extra()
    source = _open(path)
    return None if source.manifest.progress else read_hooks(source)["extra"]


def _open(path: Path) -> CheckpointSource:
    source = store.open_sound(path, of_trainer=False)
    if source is None:
        raise InputError(f"There is no checkpoint at {path}. Give a folder that engine.save or a trainer wrote.")
    return source


def _load_foreign(state: State, path: Path) -> dict[str, Any]:
    matched = foreign.match(state, open_foreign(path))
    by_group = foreign.settings_by_group(state, matched.optimizer, path)
    foreign.load(state, matched)
    for group, settings in zip(state.rules.groups, by_group, strict=True):
        group.settings.update(settings)
    return matched.checkpoint.extra()
