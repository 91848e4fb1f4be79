"""Reads `load_from`. A Runner's checkpoint pickles its logs beside the weights, which torch's safe loader refuses."""

import logging
import pickle
import types
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from zerotrain.errors import InputError

log = logging.getLogger(__name__)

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


def _read_local(filename: str, map_location: Any = None) -> Any:
    path = Path(filename).expanduser()
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    restricted = types.ModuleType("restricted_pickle")
    vars(restricted).update(Unpickler=_Unpickler, load=lambda file, **settings: _Unpickler(file, **settings).load())
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", pickle_module=restricted, weights_only=False)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, OSError, ValueError) as error:
        raise InputError(f"{path} is not a whole weights file: {error}") from None


def safe_loader() -> Any:
    """mmengine's checkpoint loader, which from now on reads local files safely. Its import brings in both engines."""
    from mmengine.runner.checkpoint import CheckpointLoader

    CheckpointLoader.register_scheme("", _read_local, force=True)
    return CheckpointLoader


def load_into(model: nn.Module, source: str) -> None:
    """Take what matches, as the Runner does, and say what did not."""
    content = safe_loader().load_checkpoint(source, map_location="cpu")
    content = content.get("state_dict", content) if isinstance(content, dict) else {}
    saved = {str(name).removeprefix("module."): t for name, t in content.items() if isinstance(t, torch.Tensor)}
    own = {name: tensor.shape for name, tensor in model.state_dict(keep_vars=True).items()}
    fitting = {name: tensor for name, tensor in saved.items() if own.get(name, tensor.shape) == tensor.shape}
    result = model.load_state_dict(fitting, strict=False)
    if len(result.missing_keys) == len(own):
        raise InputError(f"load_from: no tensor of {source} has a name and shape that the model has.")
    unmatched = {"not loaded": result.missing_keys, "only saved": result.unexpected_keys}
    details = "".join(f"\n  {len(names)} {kind}: {', '.join(names[:12])}" for kind, names in unmatched.items() if names)
    say = log.warning if details else log.info
    say(f"load_from: took {len(own) - len(result.missing_keys)} of {len(own)} tensors from {source}.{details}")
