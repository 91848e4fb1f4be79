"""Reads the state_dict in a file of `torch.save`, without running code from it."""

import pickle
import types
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from zerotrain.checkpoint import extra_state
from zerotrain.errors import InputError

_WRAPPERS = ("state_dict", "model_state", "net", "checkpoint", "model")
_NEEDED_FOR_TENSORS = {
    ("collections", "OrderedDict"),
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_parameter"),
}


class _Inert(dict[Any, Any]):
    """Stands in for every other class and function that a file names, so that none of them runs."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        super().__init__()

    def _ignore(self, *_args: Any) -> None:
        return None

    __setstate__ = __call__ = append = extend = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, name) if (module, name) in _NEEDED_FOR_TENSORS else _Inert


def load_torch_file(path: Path, skip_objects: bool) -> Any:
    """Objects that only their own code could rebuild are passed over with `skip_objects`, and refused without."""
    try:
        return _load(path, skip_objects)
    except pickle.UnpicklingError as error:
        culprit = next((line.strip() for line in str(error).splitlines() if "Unsupported" in line), "")
        raise InputError(
            f"{path} cannot be loaded without running code from it, or is not a torch file. {culprit[:160]}\n"
            "If you trust it, load it in Python and save its state_dict alone."
        ) from None
    except Exception as error:
        raise InputError(f"{path} is not a whole torch file: {type(error).__name__}: {error}") from None


def read_torch_file(path: Path, skip_objects: bool) -> dict[str, torch.Tensor]:
    """The state_dict among what the file holds."""
    content = load_torch_file(path, skip_objects)
    while isinstance(content, Mapping) and (keys := [k for k in _WRAPPERS if isinstance(content.get(k), Mapping)]):
        content = content[keys[0]]
    items: Any = content.items() if isinstance(content, Mapping) else ()
    if not skip_objects:
        items = [(k, v) if extra_state.owner(str(k)) is None else extra_state.pack(k, v) for k, v in items]
    tensors = OrderedDict((str(name), value) for name, value in items if isinstance(value, torch.Tensor))
    if not tensors:
        raise InputError(f"{path} holds no state_dict, neither bare nor under one of: {', '.join(_WRAPPERS)}.")
    if hasattr(content, "_metadata"):
        # load_state_dict tells each module from this which version of it was saved.
        vars(tensors)["_metadata"] = content._metadata
    return tensors


def _load(path: Path, skip_objects: bool) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        if not skip_objects:
            raise
    restricted = types.ModuleType("restricted_pickle")
    vars(restricted).update(Unpickler=_Unpickler, load=lambda file, **settings: _Unpickler(file, **settings).load())
    return torch.load(path, map_location="cpu", pickle_module=restricted, weights_only=False)
