"""Token sequences: generated, or the bytes of any file."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from zerotrain.errors import InputError
from zerotrain.inputs.text_files import is_compressed, pieces_of_text, refuse_bombs, text_files
from zerotrain.language.prompts import Prompts, refuse_a_split
from zerotrain.utils.cache import built_once, stamps
from zerotrain.utils.phrases import some


class _Bytes(Dataset[torch.Tensor]):
    @classmethod
    def for_inputs(cls, inputs: Path | None, **_settings: Any) -> Prompts:
        return Prompts(refuse_a_split(inputs), str.encode, lambda tokens: bytes(tokens).decode(errors="replace"))


class SyntheticTokens(_Bytes):
    """Each token is followed by one of `choices` others, so the loss can fall to log(choices)."""

    def __init__(
        self, samples: int = 100_000, length: int = 128, vocabulary: int = 256, choices: int = 4, seed: int = 0
    ) -> None:
        self.samples = samples
        self.length = length
        self.seed = seed
        # The language is the same for every seed, so that a set with another seed can validate.
        self.successors = np.random.default_rng(0).integers(vocabulary, size=(vocabulary, choices)).tolist()

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> torch.Tensor:
        rng = np.random.default_rng([self.seed, index])
        tokens = [int(rng.integers(len(self.successors)))]
        for choice in rng.integers(len(self.successors[0]), size=self.length).tolist():
            tokens.append(self.successors[tokens[-1]][choice])
        return torch.tensor(tokens)


class TextFile(_Bytes):
    """Windows over the bytes of `root`: a file, or a folder with one .txt file. The last tenth is the "val" split."""

    def __init__(self, root: str, length: int = 128, split: str = "train") -> None:
        if split not in ("train", "val"):
            raise InputError(f'split must be "train" or "val", not {split!r}.')
        self.path = text_file(root)
        self.length = length
        size = self.path.stat().st_size
        cut = size - size // 10
        self.start = 0 if split == "train" else cut
        stop = cut if split == "train" else size
        self.windows = max(stop - self.start - 1, 0) // length
        if self.windows == 0:
            raise InputError(f"{root} has {size} bytes, too few for one {split} sample of length {length}.")

    def __len__(self) -> int:
        return self.windows

    def __getitem__(self, index: int) -> torch.Tensor:
        window = np.fromfile(self.path, np.uint8, self.length + 1, offset=self.start + index * self.length)
        return torch.from_numpy(window.astype(np.int64))


def text_file(root: str) -> Path:
    """The file whose bytes are learned. Compressed text is first unpacked into the cache."""
    files = text_files(Path(root))
    if len(files) != 1:
        found = f" It has {some([file.name for file in files])}." if files else ""
        raise InputError(
            f"{root} must be a text file, or a folder with exactly one .txt file.{found} Set it with --data-root."
        )

    def write(path: Path) -> None:
        refuse_bombs(files)
        with path.open("w", encoding="utf-8") as out:
            out.writelines(pieces_of_text(files[0]))

    if not is_compressed(files[0]):
        return files[0]
    return built_once("texts", stamps(files), ".txt", write)
