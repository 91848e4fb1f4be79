"""Low-rank adapters through peft. The frozen base comes from its own files at each start, and is in no checkpoint."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from zerotrain.errors import InputError, require
from zerotrain.integrations.huggingface.base_files import BaseFiles
from zerotrain.integrations.huggingface.loading import Loaded
from zerotrain.utils.spelling import suggestion

# The others rewrite the base, or need data.
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal")


class Adapters:
    """Adds them to the model in place. This is no module, since as a child it would give every weight a second name."""

    def __init__(self, loaded: Loaded, settings: Mapping[str, Any]) -> None:
        model = loaded.model
        resized = {id(model.get_parameter(name)) for name in loaded.resized}
        _add_adapters(model, {"revision": loaded.repository.revision, **settings}, loaded.fresh)
        frozen = {name: weight for name, weight in model.named_parameters() if not weight.requires_grad}
        # The base's files lack the rows of new tokens, so such weights are stored though they are frozen.
        self.base_weights = [name for name, weight in frozen.items() if id(weight) not in resized]


def _add_adapters(model: Any, settings: Mapping[str, Any], fresh: Collection[str]) -> None:
    """Change `model` in place. `fresh` are the weights that its files lacked."""
    peft = require("peft", "huggingface")
    known = [field.name for field in dataclasses.fields(peft.LoraConfig)]
    for key in settings:
        if key not in known:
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
        peft.get_peft_model(model, peft.LoraConfig(**settings))
    except (ValueError, TypeError) as error:
        raise InputError(f"model.lora: {error}") from None
    # Beside new layers in training mode, the base would seem to have been left in eval mode on purpose.
    model.train(model.training)
    # peft leaves a module of modules_to_save frozen, and trains a copy.
    in_use = {id(p) for name, p in model.named_parameters() if not p.requires_grad and ".original_module." not in name}
    lost = sorted({name.rpartition(".")[0] for name, parameter in own.items() if id(parameter) in in_use})
    if lost:
        raise InputError(
            f"{', '.join(lost[:12])} would stay at random weights, and be missing from the adapter. "
            f"Set model.lora.modules_to_save={lost[:12]}."
        )


class BaseIdentity(nn.Module):
    """Goes into checkpoints in place of the base, and refuses to be loaded on top of another one."""

    def __init__(self, loaded: Loaded) -> None:
        super().__init__()
        self.name = loaded.repository.name
        self.digest = BaseFiles(loaded.repository, loaded.keys.variant, loaded.keys.use_safetensors).digest()

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(list(self.digest), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        if bytes(state.tolist()) != self.digest:
            raise InputError(
                f"These adapters were trained on other weights than {self.name} holds now. "
                "Set model.name and model.revision to the base that the run began with."
            )
