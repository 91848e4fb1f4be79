"""Reads `load_from`. A Runner's checkpoint pickles its logs beside the weights, which torch's safe loader refuses."""

import logging
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch
from torch import nn

from zerotrain.weights.files import is_a_shard, read_state_dict
from zerotrain.weights.module import fill
from zerotrain.weights.pickles import load_torch_file
from zerotrain.weights.torch_file import tensors_in

log = logging.getLogger(__name__)


def _read_local(filename: str, map_location: Any = None) -> Any:
    path = Path(filename).expanduser()
    if path.is_file() and path.suffix != ".safetensors" and not is_a_shard(path):
        # A model's own init_weights may look for its tensors under any key.
        return load_torch_file(path)
    return read_state_dict(path)


def _read_download(filename: str, map_location: Any = None, **_named: Any) -> Any:
    """It is kept where torch keeps it. torch would unpickle it with no limits."""
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(filename).path).name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(filename, str(path), progress=False)
    return _read_local(str(path))


def safe_loader() -> Any:
    """mmengine's checkpoint loader, which from now on reads files safely. Its import brings in both engines."""
    from mmengine.runner.checkpoint import CheckpointLoader

    CheckpointLoader.register_scheme("", _read_local, force=True)
    CheckpointLoader.register_scheme(("http://", "https://"), _read_download, force=True)
    return CheckpointLoader


def load_into(model: nn.Module, source: str) -> None:
    """Take what matches, as the Runner does, and say what did not."""
    content = safe_loader().load_checkpoint(source, map_location="cpu")
    origin = f"load_from={source!r}"
    fit = fill(model, tensors_in(content, source), origin)
    level = logging.WARNING if fit.differences() else logging.INFO
    log.log(level, fit.report(len(model.state_dict()), origin))
