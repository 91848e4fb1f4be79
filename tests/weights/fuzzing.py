"""Damages weights, manifests and configs at random. Each must be read, or be refused by an error that says where.

For a longer run than the tests make: python -m tests.weights.fuzzing SECONDS [READER ...]
"""

import argparse
import contextlib
import io
import json
import random
import shutil
import warnings
import zipfile
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file, save_file

from tests.fuzzing import damaged_bytes, damaged_json, damaged_text, fuzz
from tests.project import BASE
from tests.weights.saving import Net, net
from zerotrain.checkpoint.export import export_weights
from zerotrain.checkpoint.hook_state import join_tensors
from zerotrain.checkpoint.manifest import MANIFEST, _checksum, check_files, read_manifest
from zerotrain.checkpoint.sources import CheckpointSource, FileSource
from zerotrain.config.read.files import read_config
from zerotrain.config.read.resolving import check_config, to_json
from zerotrain.errors import InputError

STORED = Path(__file__).parents[1] / "checkpoint"
YAML_WORDS = ["&a", "*a", "<<:", "? ", "!!set", "!!int", "!!binary", "!!timestamp", "!!python/tuple", "{{_base_.data}}"]
YAML_WORDS += ["{{$UNSET:}}", "{{$UNSET:1}}", "_base_:", "_delete_:", "---", "[", "{", "|", "'", "~", "=", "0x_", "\t"]


def signed(content):
    """A manifest with the checksum that its content asks for, where it has a place for one."""
    with contextlib.suppress(ValueError, AttributeError, TypeError):
        values = json.loads(content)
        values.pop("checksum", None)
        return json.dumps(values | {"checksum": _checksum(values)}).encode()
    return content


def read_checkpoint(folder):
    manifest = read_manifest(folder)
    check_files(folder, manifest, manifest.files)
    source = CheckpointSource(folder, manifest)
    for name in source.shapes:
        join_tensors(source.optimizer(name), {kind: source.whole(name, kind) for kind in source.kinds(name)}, folder)
    join_tensors(manifest.hooks, load_file(folder / "hooks.safetensors"), folder)
    return source


def manifest(folder):
    copies = [shutil.copytree(STORED / name / "step_00000003", folder / name) for name in ("format_1", "format_2")]
    valid = {copy: (copy / MANIFEST).read_bytes() for copy in copies}

    def case(rng):
        copy = rng.choice(copies)
        (copy / MANIFEST).write_bytes(signed(damaged_json(valid[copy], rng)))
        source = read_checkpoint(copy)
        if rng.random() < 0.2:
            export_weights(source, folder / "out" / rng.choice(["a.safetensors", "b.pth"]), overwrite=True)

    return case


def damaging(path, damage, read):
    valid = path.read_bytes()

    def case(rng):
        path.write_bytes(damage(valid, rng))
        read()

    return case


def read_weights(path):
    """As fine-tuning does, it takes the tensors that fit the model."""
    source = FileSource(path)
    for name, tensor in Net().state_dict().items():
        if source.shapes.get(name) == tensor.shape:
            assert len(source.read(name, "weight", 0, tensor.numel())) == tensor.numel()


def index(folder):
    weights = dict(list(net().state_dict().items())[:4])
    for name, tensor in weights.items():
        save_file({name: tensor}, folder / f"{name}.safetensors")
    path = folder / "model.safetensors.index.json"
    path.write_text(json.dumps({"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in weights}}))
    return damaging(path, damaged_json, lambda: read_weights(folder))


def with_pickle(content, change, compression=zipfile.ZIP_STORED):
    """A torch file with another pickle in it."""
    changed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(changed, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith("data.pkl") else old.read(name))
    return changed.getvalue()


def torch_file(folder):
    def damage(content, rng):
        if rng.random() < 0.2:
            return damaged_bytes(content, rng)
        return with_pickle(content, lambda pickled: damaged_bytes(pickled, rng))

    torch.save({"model": net(), "args": argparse.Namespace(lr=1)}, folder / "a.pt")
    return damaging(folder / "a.pt", damage, lambda: read_weights(folder / "a.pt"))


def distributed(folder):
    from torch.distributed.checkpoint import save

    with warnings.catch_warnings(action="ignore"):
        save(net().head.state_dict(prefix="head."), checkpoint_id=folder, no_dist=True)
    return damaging(folder / ".metadata", damaged_bytes, lambda: read_weights(folder))


def config(name, write, damage):
    def read(path):
        values = read_config(path)
        # These errors name the key.
        with contextlib.suppress(InputError):
            json.dumps(to_json(check_config(values)))

    def reader(folder):
        (folder / "base.json").write_text(json.dumps(BASE))
        values = to_json(check_config(BASE)) | {"_base_": "base.json"}
        (folder / name).write_text(write(values))
        return damaging(folder / name, damage, lambda: read(folder / name))

    return reader


def damaged_yaml(content, rng):
    if rng.random() < 0.5:
        return damaged_text(content, rng)
    words = content.split(b" ")
    for _ in range(rng.choice([1, 2, 4])):
        words.insert(rng.randrange(len(words)), rng.choice(YAML_WORDS).encode())
    return b" ".join(words)


READERS = {
    "manifest": manifest,
    "index": index,
    "torch_file": torch_file,
    "distributed": distributed,
    "json_config": config("a.json", json.dumps, damaged_json),
    "yaml_config": config("a.yaml", yaml.safe_dump, damaged_yaml),
}


def outcome(_name, case, seed, folder):
    """It is "read" or "refused". Any other outcome raises."""
    try:
        case(random.Random(seed))
    except InputError as error:
        # A config's base may lie anywhere, and its error names that file.
        if str(folder) not in str(error) and not str(error).startswith("Cannot read the config /"):
            raise
        return "refused"
    return "read"


if __name__ == "__main__":
    fuzz(READERS, outcome)
