"""Checks a model's folder before transformers reads it, which it does with no limits."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import MIB, Limit, check_depth, inside, read_bytes
from zerotrain.weights.files import INDEX
from zerotrain.weights.pickles import can_be_mapped

MODEL_JSON = Limit("a JSON file of a Hugging Face folder", 256 * MIB)
_TOKENS = ("tokenizer.json", "vocab.json", "added_tokens.json", "special_tokens_map.json")
# The keys under which these files name others.
_NAMING = {
    "config.json": ("configuration_files", "transformers_weights"),
    "generation_config.json": (),
    "tokenizer_config.json": ("fast_tokenizer_files",),
}
# The files that transformers unpickles, and those that it takes in their place.
_WEIGHTS = {"pytorch_model*.bin": "model*.safetensors", "adapter_model.bin": "adapter_model.safetensors"}


def check_folder(folder: Path, class_name: str, use_safetensors: bool | None) -> None:
    """The files that this class of transformers reads, here and in an adapter's base."""
    for place in filter(None, [folder, _local_base(folder)]):
        for name, keys in _NAMING.items():
            content = _content(place / name, MODEL_JSON)
            for key in keys:
                _check_names(content.get(key), place / name)
        if class_name.endswith("Tokenizer"):
            for name in _TOKENS:
                _text(place / name, MODEL_JSON)
        elif not class_name.endswith("Config"):
            _check_weights(place, use_safetensors)


def _check_weights(folder: Path, use_safetensors: bool | None) -> None:
    for index in folder.glob("[!.]*.index*.json"):
        files = _content(index, INDEX).get("weight_map")
        _check_names(list(files.values()) if isinstance(files, dict) else None, index)
    for pickled, preferred in _WEIGHTS.items():
        if use_safetensors is False or not any(folder.glob(preferred)):
            for path in folder.glob(pickled):
                _check_pickled(path)


def _local_base(folder: Path) -> Path | None:
    """The folder of an adapter's base. It names a model, as a name on the hub does, and so may lie anywhere."""
    base = _content(folder / "adapter_config.json", MODEL_JSON).get("base_model_name_or_path")
    return Path(base) if isinstance(base, str) and os.path.isdir(base) else None  # noqa: PTH112


def _check_pickled(path: Path) -> None:
    if not can_be_mapped(path) and zipfile.is_zipfile(path):
        raise InputError(f"{path} is compressed, and transformers would misread it. Save it again with torch.save.")


def _text(path: Path, limit: Limit) -> str:
    """The library has its own words for a file that is missing or garbled."""
    try:
        text = read_bytes(path, limit).decode(errors="replace")
    except OSError:
        return ""
    check_depth(text, path)
    return text


def _content(path: Path, limit: Limit) -> dict[str, Any]:
    try:
        content = json.loads(_text(path, limit))
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def _check_names(names: Any, named_by: Path) -> None:
    listed = names if isinstance(names, list | dict) else [names]
    for name in {name for name in listed if isinstance(name, str)}:
        inside(named_by.parent, name, named_by)
