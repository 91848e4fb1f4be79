"""Calls `from_pretrained`, with an error that a user can act on."""

import logging
import os
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from zerotrain.engines.gating.first_weights import from_mapped_files
from zerotrain.errors import InputError, require

log = logging.getLogger(__name__)


def load_pretrained(class_name: str, name: str, **arguments: Any) -> Any:
    """`name` is a folder, or a model on the hub."""
    cls = transformers_class(class_name)
    folder = Path(name).expanduser()
    try:
        return cls.from_pretrained(str(folder) if folder.is_dir() else name, **arguments)
    except (OSError, ValueError) as error:
        raise InputError(
            f'{class_name} cannot load "{name}": {str(error).splitlines()[0]}\n'
            "Give a model's name on the Hugging Face hub, or a folder that save_pretrained wrote."
        ) from None


def with_saved_weights(architecture: str, name: str, config: Any) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that start anew."""
    arguments = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True}
    # The library's own threads would each read whole tensors, out of the engine's sight.
    with from_mapped_files(), mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):
        # Otherwise the first eval() on a GPU fetches kernels from the hub, and swaps them in while the run goes on.
        model, report = load_pretrained(architecture, name, config=config, use_kernels=False, **arguments)
    if fresh := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        log.warning(
            f"{name} has no fitting weights for {len(fresh)} tensors, which start anew: {', '.join(fresh[:12])}"
        )
    return model, fresh


def transformers_class(name: str) -> Any:
    if (cls := getattr(require("transformers", "huggingface"), name, None)) is None:
        raise InputError(f'transformers has no class {name}. Set model.architecture, such as "AutoModelForCausalLM".')
    return cls
