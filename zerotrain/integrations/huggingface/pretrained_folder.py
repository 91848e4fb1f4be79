"""A hook that leaves the trained model in the form that `from_pretrained` takes."""

import logging
from pathlib import Path
from typing import Any

import torch

from zerotrain.errors import InputError
from zerotrain.integrations.huggingface.model import HuggingFaceModel
from zerotrain.integrations.huggingface.repository import load_tokenizer
from zerotrain.outputs import Inputs, OutputFolder, Purpose
from zerotrain.weights.files import read_state_dict

log = logging.getLogger(__name__)

_WAY_OUT = "Choose another --work-dir"


class PretrainedFolder:
    """Writes <run folder>/huggingface. The run folder itself will not do, as its config.json is zerotrain's."""

    def __init__(self, tokenizer: str | dict[str, Any] | None = None) -> None:
        self.tokenizer = load_tokenizer(tokenizer) if tokenizer else None

    def before_train(self, run: Any) -> None:
        if not isinstance(run.engine.model, HuggingFaceModel):
            raise InputError('The hook "huggingface_folder" needs model.type="huggingface".')
        self._output(run)

    def after_train(self, run: Any) -> None:
        if run.rank != 0:
            return
        model = run.engine.model
        weights = read_state_dict(run.work_dir / "model.safetensors")
        if not model.adapters:
            for name in weights.keys() & model.saved_dtypes.keys():
                weights[name] = weights[name].to(model.saved_dtypes[name])
        for name, entry in run.engine.state.entries.items():
            if name in weights:
                # save_pretrained tells tied weights by their shared memory.
                weights |= dict.fromkeys(entry.aliases, weights[name])
        output = self._output(run)
        # By now the work is done, so a file that the user has changed is set aside, and not a reason to stop.
        with output.written(sets_aside=True) as folder:
            if model.adapters:
                model.adapters.save(weights, folder)
            else:
                _save_model(model.original, weights, folder)
            if self.tokenizer:
                self.tokenizer.save_pretrained(folder)
        loader = "PeftModel.from_pretrained" if model.adapters else "from_pretrained"
        log.info(f"{loader} loads {output.path}.")

    def _output(self, run: Any) -> OutputFolder:
        folder = run.work_dir / "huggingface"
        base = Path(run.engine.model.original.name_or_path)
        if folder.is_dir() and base.is_dir() and folder.samefile(base):
            raise InputError(f'The hook "huggingface_folder" would write over {folder}, the model itself. {_WAY_OUT}.')
        return OutputFolder(folder, Purpose("the model of a run"), Inputs(), overwrite=False, way_out=_WAY_OUT)


def _save_model(model: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
    loaded_as = model.config.dtype
    model.save_pretrained(folder, state_dict=weights)
    if loaded_as is not None:
        # It has recorded the type that the engine computes with, and not that of `weights`.
        model.config.dtype = loaded_as
        model.config.save_pretrained(folder)
