"""Text files for a language model to continue."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from zerotrain.errors import InputError
from zerotrain.inputs.text_files import open_text, text_files, text_name
from zerotrain.inputs.untrusted import MIB, Limit
from zerotrain.outputs import file_name

PROMPT = Limit("a prompt", MIB)
_CONTINUED = ".continued.txt"


class Prompts:
    """Each file is one prompt. A batch has a list of `prompts`, and the model predicts a list of their new tokens."""

    def __init__(self, path: Path, encode: Callable[[str], Sequence[int]], decode: Callable[[list[int]], str]) -> None:
        self.files = list(text_files(path))
        if not path.is_file():
            self.files = [file for file in self.files if not file.name.endswith(_CONTINUED)]
        self.encode = encode
        self.decode = decode
        if not self.files:
            raise InputError(f"{path} holds no .txt file. Put each text to be continued into one.")
        by_name: dict[str, Path] = {}
        for file in self.files:
            _read(file)
            first = by_name.setdefault(text_name(file), file)
            if first != file:
                raise InputError(f"{first} and {file} would both give {text_name(file)}.continued.txt. Rename one.")

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[str, str]:
        return text_name(self.files[index]), _read(self.files[index])

    def collate(self, samples: list[tuple[str, str]]) -> dict[str, Any]:
        return {
            "names": [name for name, _ in samples],
            "prompts": [torch.tensor(list(self.encode(text))) for _, text in samples],
        }

    def output_names(self, _method: str, _dataset: Any) -> list[tuple[str, Path]]:
        return [(file_name(text_name(file), _CONTINUED), file) for file in self.files]

    def write_results(self, predictions: Sequence[torch.Tensor], batch: dict[str, Any], folder: Path) -> None:
        """NAME.continued.txt is the prompt and then its continuation."""
        for name, prompt, tokens in zip(batch["names"], batch["prompts"], predictions, strict=True):
            # Together, since a tokenizer's spaces depend on what comes before.
            text = self.decode([*prompt.tolist(), *tokens.tolist()])
            (folder / file_name(name, _CONTINUED)).write_text(text, encoding="utf-8")


def refuse_a_split(inputs: Path | None) -> Path:
    if inputs is None:
        raise InputError("A language model continues texts, and not a split. Give a .txt file, or a folder of them.")
    return inputs


def _read(file: Path) -> str:
    too_long = InputError(f"{file} is over {PROMPT}. A prompt is the few lines that the model is to go on from.")
    if file.stat().st_size > PROMPT.size:
        raise too_long
    with open_text(file) as opened:
        text = opened.read(PROMPT.size)
        # A compressed file may be far longer than it looks.
        if opened.read(1):
            raise too_long
    if not text.strip():
        raise InputError(f"{file} is empty. Write the beginning of a text into it.")
    # Editors end a file with a line break, which is not meant as part of the prompt.
    end = len(text.rstrip())
    return text[:end] + text[end:].partition("\n")[0]
