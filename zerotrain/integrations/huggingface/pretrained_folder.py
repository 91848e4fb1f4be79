"""A hook that leaves the trained model in the form that `from_pretrained` takes."""

import logging
from typing import Any

from zerotrain.checkpoint.sources import read_state_dict
from zerotrain.errors import InputError
from zerotrain.integrations.huggingface.loading import load_pretrained
from zerotrain.integrations.huggingface.model import HuggingFaceModel

log = logging.getLogger(__name__)


class PretrainedFolder:
    """Writes <run folder>/huggingface. The run folder itself will not do, as its config.json is zerotrain's."""

    def __init__(self, tokenizer: str | None = None) -> None:
        self.tokenizer = tokenizer and load_pretrained("AutoTokenizer", tokenizer)

    def before_train(self, run: Any) -> None:
        if not isinstance(run.engine.model, HuggingFaceModel):
            raise InputError('The hook "huggingface_folder" needs model.type="huggingface".')

    def after_train(self, run: Any) -> None:
        if run.rank == 0:
            folder, weights = run.work_dir / "huggingface", read_state_dict(run.work_dir / "model.safetensors")
            for name, entry in run.engine.state.entries.items():
                # save_pretrained tells tied weights by their shared memory.
                weights |= dict.fromkeys(entry.aliases, weights[name])
            run.engine.model.original.save_pretrained(folder, state_dict=weights)
            if self.tokenizer:
                self.tokenizer.save_pretrained(folder)
            log.info(f"from_pretrained loads {folder}.")
