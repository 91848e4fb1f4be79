"""Reads `load_from`. A Runner's checkpoint pickles its logs beside the weights, which torch's safe loader refuses."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zerotrain.checkpoint.sources import read_state_dict
from zerotrain.checkpoint.torch_file import load_torch_file
from zerotrain.errors import InputError

log = logging.getLogger(__name__)


def _read_local(filename: str, map_location: Any = None) -> Any:
    path = Path(filename).expanduser()
    if path.is_file() and path.suffix != ".safetensors":
        # A model's own init_weights may look for its tensors under any key.
        return load_torch_file(path, skip_objects=True)
    return read_state_dict(path)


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
