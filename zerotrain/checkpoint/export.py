"""Writes a checkpoint's weights as one plain file. It needs no engine, no model and no process group."""

import functools
import json
from collections import OrderedDict
from pathlib import Path

import torch

from zerotrain.checkpoint.manifest import read_manifest
from zerotrain.checkpoint.snapshot import MASK, WEIGHT
from zerotrain.checkpoint.sources import CLASSES, GEOMETRY, NOTES, CheckpointSource, masks_file
from zerotrain.checkpoint.store import EMA_WEIGHTS, WEIGHTS, checkpoint_path
from zerotrain.checkpoint.tensor_file import Pending, write_tensors
from zerotrain.config.patterns import uncompiled
from zerotrain.errors import InputError
from zerotrain.weights import extra_state


def export_run(run: Path, step: int) -> None:
    """Put the weights of a step that was just saved into the run folder, and the moving average beside them."""
    folder, average = checkpoint_path(run, step), run / EMA_WEIGHTS
    source = CheckpointSource(folder, read_manifest(folder))
    export_weights(source, run / WEIGHTS)
    if source.has_average():
        export_weights(CheckpointSource(folder, source.manifest, ema=True), average)
    else:
        # An earlier start of this run may have kept an average, which would now pass for this step's.
        for path in (average, masks_file(average)):
            path.unlink(missing_ok=True)


def export_weights(source: CheckpointSource, out: Path) -> None:
    """The model's whole state_dict, floats in fp32 and tied names included. Masks, if any, go beside it."""
    if out.suffix not in (".safetensors", ".pth", ".pt"):
        raise InputError(f"{out}: weights are exported as .safetensors or .pth.")
    masks = {
        name: _pending(source, name, MASK)
        for name in map(uncompiled, source.manifest.entries)
        if source.has(name, MASK)
    }
    records = {CLASSES: source.classes, GEOMETRY: source.geometry}
    metadata = {key: json.dumps(value) for key, value in records.items() if value}
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        _write(out, {name: _pending(source, name, WEIGHT) for name in source.shapes}, metadata)
        if masks:
            _write(masks_file(out), masks)
        else:
            masks_file(out).unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot write {out}: {error}") from None


def _pending(source: CheckpointSource, name: str, kind: str) -> Pending:
    stored = source.dtype(name, kind)
    dtype = torch.float32 if stored in (torch.float16, torch.bfloat16) else stored
    whole = functools.partial(source.whole, name, kind)
    return Pending(dtype, source.shapes[name], lambda: whole().to(dtype))


def _write(path: Path, tensors: dict[str, Pending], metadata: dict[str, str] | None = None) -> None:
    partial = path.with_name(path.name + ".partial")
    try:
        if path.suffix == ".safetensors":
            write_tensors(partial, tensors, metadata)
        else:
            whole = OrderedDict(extra_state.unpack(name, pending.produce()) for name, pending in tensors.items())
            if metadata:
                # A key beside the tensors would fail a strict `load_state_dict`.
                vars(whole)["_metadata"] = {NOTES: metadata}
            try:
                torch.save(whole, partial)
            except KeyError as error:  # torch 2.5 has uint16, uint32 and uint64, but cannot save them.
                raise InputError(
                    f"torch {torch.__version__} cannot write {path}: {error.args[0]}. Export as .safetensors."
                ) from None
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
