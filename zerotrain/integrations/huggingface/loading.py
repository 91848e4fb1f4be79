"""Calls `from_pretrained`, with an error that a user can act on."""

from pathlib import Path
from typing import Any

from zerotrain.errors import InputError, require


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


def transformers_class(name: str) -> Any:
    if (cls := getattr(require("transformers", "huggingface"), name, None)) is None:
        raise InputError(f'transformers has no class {name}. Set model.architecture, such as "AutoModelForCausalLM".')
    return cls
