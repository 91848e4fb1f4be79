"""Low-rank adapters through peft. The frozen base comes from its own files at each start, and is in no checkpoint."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from zerotrain.config.checking import suggestion
from zerotrain.errors import InputError, require

# The others rewrite the base, or need data.
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal")
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def add_adapters(model: Any, settings: Mapping[str, Any], fresh: Collection[str]) -> Any:
    """Change `model` in place, and return peft's wrapper of it. `fresh` are the weights that its files lacked."""
    peft = require("peft", "huggingface")
    known = [field.name for field in dataclasses.fields(peft.LoraConfig)]
    for key in settings.keys() - known:
        raise InputError(f"Unknown key model.lora.{key}. {suggestion(key, known)}")
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise InputError(
            f"model.lora.init_lora_weights={settings['init_lora_weights']!r} changes the base or needs data, and the "
            f"base is not stored. Use one of {_PLAIN_STARTS}."
        )
    if settings.get("alora_invocation_tokens"):
        raise InputError("model.lora.alora_invocation_tokens needs peft's own forward. Leave it out.")
    own = {name: parameter for name, parameter in model.named_parameters() if name in fresh}
    try:
        wrapper = peft.get_peft_model(model, peft.LoraConfig(**settings))
    except (ValueError, TypeError) as error:
        raise InputError(f"model.lora: {error}") from None
    # Beside new layers in training mode, the base would seem to have been left in eval mode on purpose.
    model.train(model.training)
    # peft leaves a module of modules_to_save frozen, and trains a copy.
    in_use = {id(p) for name, p in model.named_parameters() if not p.requires_grad and ".original_module." not in name}
    if lost := sorted({name.rpartition(".")[0] for name, parameter in own.items() if id(parameter) in in_use}):
        raise InputError(
            f"{', '.join(lost[:12])} would stay at random weights, and be missing from the adapter. "
            f"Set model.lora.modules_to_save={lost[:12]}."
        )
    return wrapper


class BaseIdentity(nn.Module):
    """Goes into checkpoints in place of the base, and refuses to be loaded on top of another one."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.digest = name, _digest(name)

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(list(self.digest), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        if bytes(state.tolist()) != self.digest:
            raise InputError(
                f"These adapters were trained on other weights than {self.name} holds now. "
                "Set model.name to a folder with the base that the run began with."
            )


def _digest(name: str) -> bytes:
    """Of the weight files' sizes and of samples from all over them, so a large model is not read whole."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = Path(require("transformers.utils", "huggingface").cached_file(name, "config.json")).parent
    digest = xxhash.xxh3_128()
    for path in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with path.open("rb") as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()
