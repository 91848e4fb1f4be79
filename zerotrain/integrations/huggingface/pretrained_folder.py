"""A hook that leaves the trained model in the form that `from_pretrained` takes."""

import logging
from pathlib import Path
from typing import Any

import torch

from zerotrain.errors import InputError
from zerotrain.integrations.huggingface.model import HuggingFaceModel
from zerotrain.integrations.huggingface.repository import load_tokenizer
from zerotrain.weights.files import read_state_dict

log = logging.getLogger(__name__)


class PretrainedFolder:
    """Writes <run folder>/huggingface. The run folder itself will not do, as its config.json is zerotrain's."""

    def __init__(self, tokenizer: str | dict[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer and load_tokenizer(tokenizer)

    def before_train(self, run: Any) -> None:
        if not isinstance(run.engine.model, HuggingFaceModel):
            raise InputError('The hook "huggingface_folder" needs model.type="huggingface".')

    def after_train(self, run: Any) -> None:
        if run.rank != 0:
            return
        model = run.engine.model
        folder = run.work_dir / "huggingface"
        weights = read_state_dict(run.work_dir / "model.safetensors")
        if not model.adapters:
            for name in weights.keys() & model.saved_dtypes.keys():
                weights[name] = weights[name].to(model.saved_dtypes[name])
        for name, entry in run.engine.state.entries.items():
            if name in weights:
                # save_pretrained tells tied weights by their shared memory.
                weights |= dict.fromkeys(entry.aliases, weights[name])
        if model.adapters:
            model.adapters.save(weights, folder)
            log.info(f"PeftModel.from_pretrained loads {folder}.")
        else:
            _save_model(model.original, weights, folder)
            log.info(f"from_pretrained loads {folder}.")
        if self.tokenizer:
            self.tokenizer.save_pretrained(folder)


def _save_model(model: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
    loaded_as = model.config.dtype
    model.save_pretrained(folder, state_dict=weights)
    if loaded_as is not None:
        # It has recorded the type that the engine computes with, and not that of `weights`.
        model.config.dtype = loaded_as
        model.config.save_pretrained(folder)
