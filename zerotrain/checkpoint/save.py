"""Writes a checkpoint. Each rank writes the pieces that it holds, and a rename commits them all."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from zerotrain.checkpoint.hook_state import HOOK_FILES
from zerotrain.checkpoint.manifest import FORMAT_VERSION, MANIFEST, Manifest, read_manifest, write_manifest
from zerotrain.checkpoint.tensor_file import Pending, sync_to_disk, write_tensors
from zerotrain.engines.engine import Engine
from zerotrain.engines.state import MASK, WEIGHT, Shard
from zerotrain.errors import TrainingError
from zerotrain.runtime import ranks
from zerotrain.version import __version__

PARTIAL_SUFFIX = ".partial"
WEIGHT_FILES = "weights"


class Contents(NamedTuple):
    """What a checkpoint holds beside the engine's state. The hooks' is as `split_tensors` leaves it."""

    progress: dict[str, Any]
    config: dict[str, Any]
    hooks: dict[str, Any]
    hook_tensors: dict[str, torch.Tensor]


def save_checkpoint(folder: Path, engine: Engine, contents: Contents, weights: bool = True) -> None:
    """All ranks call this, and all raise if any cannot write.

    A checkpoint that exists is revised: new files join its own under new names, and the manifest is replaced.
    Without `weights`, the engine's files stay as they are.
    """
    partial, files = folder.with_name(folder.name + PARTIAL_SUFFIX), dict[str, Any]()
    earlier = ranks.broadcast_object(read_manifest(folder) if ranks.rank() == 0 and folder.exists() else None)
    suffix = f".{_revision(earlier) + 1}.safetensors" if earlier else ".safetensors"
    weights = weights or not earlier
    with engine.buffers_set_aside() if weights else contextlib.nullcontext(), _together(partial):
        shards = engine.state.shards()
        for made in (partial.parent, partial):
            # Never the run folder itself, which the user may have just moved.
            made.mkdir(exist_ok=True)
        for stem, kinds in [(WEIGHT_FILES, [WEIGHT, MASK]), ("optimizer", engine.state.moments)] if weights else ():
            files |= _write(partial / f"{stem}-{ranks.rank():05d}{suffix}", *_owned_pieces(shards, kinds))
        if contents.hook_tensors and ranks.rank() == 0:
            files |= _write(partial / f"{HOOK_FILES}{suffix}", contents.hook_tensors, {})
    files = {name: record for of_rank in ranks.gather_object(files) for name, record in of_rank.items()}
    with _together(partial):
        if ranks.rank() == 0:
            manifest = _describe(engine, shards, files, contents)
            if earlier and not weights:
                kept = {name: record for name, record in earlier.files.items() if not name.startswith(HOOK_FILES)}
                manifest = dataclasses.replace(manifest, entries=earlier.entries, files=kept | files)
            write_manifest(partial, manifest)
            (_commit_revision if earlier else _commit)(partial, folder, manifest)


def _revision(manifest: Manifest) -> int:
    return max(int(number) for name in manifest.files for number in name.split(".")[1:-1] or ["0"])


def _commit(partial: Path, folder: Path, _manifest: Manifest) -> None:
    sync_to_disk(partial)
    partial.rename(folder)
    sync_to_disk(folder.parent)


def _commit_revision(partial: Path, folder: Path, manifest: Manifest) -> None:
    for names in ([name for name in manifest.files if (partial / name).exists()], [MANIFEST]):
        for name in names:
            (partial / name).replace(folder / name)
        sync_to_disk(folder)
    shutil.rmtree(partial)
    for stem in (WEIGHT_FILES, "optimizer", HOOK_FILES):
        for path in folder.glob(f"{stem}*.safetensors"):
            if path.name not in manifest.files:
                path.unlink()


def _describe(engine: Engine, shards: dict[str, Shard], files: dict[str, Any], contents: Contents) -> Manifest:
    scale = engine.loss_scale
    return Manifest(
        format_version=FORMAT_VERSION,
        zerotrain_version=__version__,
        entries=_describe_entries(engine, shards),
        files=files,
        updates=engine.updates,
        loss_scale={"value": scale.value, "clean_steps": scale.clean_steps} if scale.dynamic else None,
        progress=contents.progress,
        random={"seed": contents.config["train"]["seed"], "step": contents.progress["step"]},
        hooks=contents.hooks,
        config=contents.config,
    )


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
    if problems := [found for found in ranks.all_gather_object(problem) if found]:
        shutil.rmtree(partial, ignore_errors=True)
        raise TrainingError(
            f"Cannot write the checkpoint {partial.with_suffix('')} ({problems[0]}). "
            "Make room, or make the folder writable. Earlier checkpoints are as they were."
        )
