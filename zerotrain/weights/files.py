"""Tells what kind of weights a path holds, and opens them."""

import re
from collections import OrderedDict
from collections.abc import Collection
from pathlib import Path

import torch

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import KIB, MIB, Limit, inside, read_bytes, read_json
from zerotrain.torch_internals import STATE_METADATA
from zerotrain.utils.phrases import some
from zerotrain.weights.adapters import ADAPTER_FILES
from zerotrain.weights.distributed import METADATA, read_distributed
from zerotrain.weights.stored import SafetensorsFile, Tensors
from zerotrain.weights.torch_file import read_torch_file
from zerotrain.weights.zero import MODEL_FILES, ZeroFolder

INDEX = Limit("an index of shards", 128 * MIB)
LATEST_FILE = "latest"
LATEST = Limit("DeepSpeed's file `latest`", KIB)
# What a folder's weights may be called, in the order in which they are looked for.
_IN_A_FOLDER = (
    "model.safetensors",
    "*.safetensors.index.json",
    "pytorch_model.bin",
    "*.bin.index.json",
    *ADAPTER_FILES,
)
_ONE_OF_SEVERAL = re.compile(r"-\d+-of-(?!0*1\b)\d+\.\w+$|\.distcp$|_optim_states\.pt$|^zero_pp_rank_")


def weights_in(folder: Path) -> Path | None:
    """The file in it that stands for its weights, or the folder of a distributed checkpoint."""
    for pattern in _IN_A_FOLDER:
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            raise InputError(f"{folder} holds {' and '.join(path.name for path in found)}. Give one of them.")
        if found:
            return found[0]
    folder = tagged_in(folder) or folder
    if (folder / METADATA).is_file() or any(folder.glob(MODEL_FILES)):
        return folder
    return None


def tagged_in(folder: Path) -> Path | None:
    """DeepSpeed notes the name of its newest checkpoint in a file, and its converter that of a universal one."""
    tagged = []
    for note in (folder / LATEST_FILE, folder / "latest_universal"):
        if note.is_file():
            tag = read_bytes(note, LATEST).decode("utf-8-sig", errors="replace").strip()
            tagged.append(inside(folder, tag, note))
    return next((path for path in tagged if path.is_dir()), tagged[0] if tagged else None)


def model_in(folder: Path) -> Path | None:
    """The file or folder in which ColossalAI's Booster has saved a model, beside its optimizer."""
    found = [path for path in folder.glob("model*") if path.suffix in ("", ".pt", ".pth", ".bin")]
    has_optimizer = any(folder.glob("optim*"))
    return found[0] if len(found) == 1 and has_optimizer else None


def open_tensors(path: Path, wanted: Collection[str] = ()) -> Tensors:
    """`wanted` are keys under which a torch file's tensors are wanted, though it has a usual one such as `model`."""
    if not path.exists():
        raise InputError(f"The weights file {path} does not exist.")
    if path.is_dir():
        found = weights_in(path)
        if found is None and (model := model_in(path)):
            return open_tensors(model, wanted)
        if found is None:
            raise InputError(
                f"{path} holds no weights: none of {', '.join(_IN_A_FOLDER)}, and no checkpoint of zerotrain, "
                "DeepSpeed or torch.distributed. Give the file itself."
            )
        if found.is_dir():
            return read_distributed(found) if (found / METADATA).is_file() else ZeroFolder(found).weights()
        path = found
    if path.name.endswith(".index.json"):
        return _read_shards(path)
    if is_a_shard(path):
        raise InputError(f"{path} is one shard of several, and holds only a part of the model. Give its folder.")
    return _read_file(path, wanted)


def is_a_shard(path: Path) -> bool:
    is_split = path.name.startswith("mp_rank_") and any(path.parent.glob("mp_rank_01*"))
    return is_split or _ONE_OF_SEVERAL.search(path.name) is not None


def read_state_dict(path: Path) -> dict[str, torch.Tensor]:
    """All of the tensors, under the file's own names."""
    tensors = open_tensors(path)
    state = OrderedDict(tensors.items())
    if tensors.versions:
        setattr(state, STATE_METADATA, tensors.versions)
    return state


def _read_file(path: Path, wanted: Collection[str] = ()) -> Tensors:
    if path.suffix.lower() == ".safetensors":
        return SafetensorsFile(path).tensors()
    return read_torch_file(path, wanted)


def _read_shards(index: Path) -> Tensors:
    try:
        names = read_json(index, INDEX)["weight_map"]
        paths = {file: inside(index.parent, file, index) for file in set(names.values())}
        files = {name: paths[file] for name, file in names.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is not a whole index of shards with a weight_map: {error}") from None
    missing = sorted({path.name for path in paths.values() if not path.is_file()})
    if missing:
        raise InputError(f"{index.parent} lacks {some(missing)}, which {index.name} lists. Download it again.")
    shards = {path: _read_file(path) for path in set(paths.values())}
    for name, path in files.items():
        if name not in shards[path]:
            raise InputError(f"{path} lacks {name}, which {index.name} says it holds. Download both again.")
    return Tensors({name: shards[path].stored[name] for name, path in files.items()})
