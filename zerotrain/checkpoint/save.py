"""Writes a checkpoint. Each rank writes the pieces that it holds, and a rename commits them all."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from zerotrain.checkpoint.hook_state import HOOK_FILE, split_tensors
from zerotrain.checkpoint.manifest import FORMAT_VERSION, Manifest, write_manifest
from zerotrain.checkpoint.tensor_file import Pending, sync_to_disk, write_tensors
from zerotrain.engines.engine import Engine
from zerotrain.engines.state import MASK, WEIGHT, Shard
from zerotrain.errors import TrainingError
from zerotrain.runtime import ranks
from zerotrain.version import __version__

PARTIAL_SUFFIX = ".partial"
WEIGHT_FILES = "weights"


def save_checkpoint(
    folder: Path, engine: Engine, progress: dict[str, Any], hooks: dict[str, Any], config: dict[str, Any]
) -> None:
    """All ranks call this, and all raise if any cannot write."""
    partial = folder.with_name(folder.name + PARTIAL_SUFFIX)
    engine.equalise_buffers()
    shards = engine.state.shards()
    hook_tensors: dict[str, torch.Tensor] = {}
    hook_values = split_tensors(hooks, hook_tensors, "hooks")
    files: dict[str, Any] = {}
    with _together(partial):
        partial.mkdir(parents=True, exist_ok=True)
        for stem, kinds in [(WEIGHT_FILES, [WEIGHT, MASK]), ("optimizer", engine.state.moments)]:
            files |= _write(partial / f"{stem}-{ranks.rank():05d}.safetensors", *_owned_pieces(shards, kinds))
        if hook_tensors and ranks.rank() == 0:
            files |= _write(partial / HOOK_FILE, hook_tensors, {})
    written = ranks.gather_on_first(files)
    with _together(partial):
        if ranks.rank() == 0:
            scale = engine.loss_scale
            manifest = Manifest(
                format_version=FORMAT_VERSION,
                zerotrain_version=__version__,
                entries=_describe_entries(engine, shards),
                files={name: record for of_rank in written for name, record in of_rank.items()},
                updates=engine.updates,
                loss_scale={"value": scale.value, "clean_steps": scale.clean_steps} if scale.dynamic else None,
                progress=progress,
                random={"seed": config["train"]["seed"], "step": progress["step"]},
                hooks=hook_values,
                config=config,
            )
            write_manifest(partial, manifest)
            sync_to_disk(partial)
            partial.rename(folder)
            sync_to_disk(folder.parent)


def _owned_pieces(shards: dict[str, Shard], kinds: list[str]) -> tuple[dict[str, torch.Tensor], dict[str, int]]:
    pieces, starts = {}, {}
    for name, shard in shards.items():
        start, stop = shard.owned()
        for kind in kinds:
            if kind in shard.tensors and stop > start:
                pieces[f"{kind}/{name}"] = shard.tensors[kind][start - shard.start : stop - shard.start]
                starts[f"{kind}/{name}"] = start
    return pieces, starts


def _write(path: Path, tensors: dict[str, torch.Tensor], starts: dict[str, int]) -> dict[str, Any]:
    checksum = write_tensors(path, {key: Pending.of(tensor) for key, tensor in tensors.items()})
    runs = {key: [start, start + len(tensors[key])] for key, start in starts.items()}
    return {path.name: {"bytes": path.stat().st_size, "checksum": checksum, "pieces": runs}}


def _describe_entries(engine: Engine, shards: dict[str, Shard]) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "shape": entry.shape,
            "dtype": str(entry.dtype).removeprefix("torch."),
            "aliases": entry.aliases,
            "kinds": list(shards[name].tensors),
        }
        for name, entry in engine.state.entries.items()
    }


@contextlib.contextmanager
def _together(partial: Path) -> Iterator[None]:
    problem = None
    try:
        yield
    except OSError as error:
        problem = f"rank {ranks.rank()}: {error}"
    if problems := [found for found in ranks.gather(problem) if found]:
        shutil.rmtree(partial, ignore_errors=True)
        raise TrainingError(
            f"Cannot write the checkpoint {partial.with_suffix('')} ({problems[0]}). "
            "Earlier checkpoints are as they were: make room, and go on with --resume."
        )
