"""A text file as windows of tokens, for a causal language model."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from zerotrain.errors import InputError
from zerotrain.inputs.text_files import PIECE_CHARACTERS, open_text, pieces_of_text, refuse_bombs, text_files
from zerotrain.inputs.untrusted import parse_json
from zerotrain.integrations.huggingface.repository import load_tokenizer
from zerotrain.language.prompts import Prompts, refuse_a_split
from zerotrain.utils.cache import built_once, stamps
from zerotrain.utils.malloc import give_back_freed_pages

_TOKEN = np.dtype("<u4")
_RECORD_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.gz|\.bz2|\.xz)?$", re.IGNORECASE)
_RECORD_KEYS = {"messages", "conversations", "prompt", "instruction", "text"}
_RECORD_START = re.compile(rf'\s*\{{.*"({"|".join(_RECORD_KEYS)})"\s*:')
_FOR_CHAT = 'For conversations, set type="huggingface_chat".'
_LONGEST_RECORD = 2**20
# In characters. A tokenizer takes some hundred bytes of memory for each that it is given at once.
_LONGEST_UNCUT = 2**22
_OVERLAP = 2**11
_LONGEST_TOKEN = 2**8
_MANY_TOKENS = 2**14

_Encode = Callable[[str], list[int]]


class TokenisedText:
    """`root` is a text file, or a folder of .txt files. The last `val_fraction` of its tokens is the "val" split."""

    def __init__(
        self,
        root: str,
        tokenizer: str | dict[str, Any],
        length: int = 128,
        split: str = "train",
        val_fraction: float = 0.1,
    ) -> None:
        if split not in ("train", "val") or not 0 <= val_fraction <= 1 or length < 2:
            raise InputError('huggingface_text takes split "train" or "val", val_fraction 0 to 1, and length from 2.')
        files = text_files(Path(root))
        if not files:
            problem = f"{root} must be a text file, or a folder of .txt files. Set it with --data-root."
            has_rows = any(_RECORD_NAME.search(path.name) or path.suffix == ".parquet" for path in Path(root).glob("*"))
            raise InputError(f"{problem} {_FOR_CHAT}" if has_rows else problem)
        for file in files:
            _refuse_records(file)
        self.path = _tokenised(files, load_tokenizer(tokenizer))
        self.length = length
        count = self.path.stat().st_size // _TOKEN.itemsize
        cut = count - round(count * val_fraction)
        self.start = 0 if split == "train" else cut
        stop = cut if split == "train" else count
        self.windows = (stop - self.start) // length
        if not self.windows:
            raise InputError(f"{root} has {count} tokens, too few for one {split} sample of length {length}.")

    @classmethod
    def for_inputs(cls, inputs: Path | None, *, tokenizer: str | dict[str, Any], **_settings: Any) -> Prompts:
        built = load_tokenizer(tokenizer)
        # As in training, with no special tokens.
        encode = functools.partial(built.encode, add_special_tokens=False)
        return Prompts(refuse_a_split(inputs), encode, functools.partial(built.decode, skip_special_tokens=True))

    def __len__(self) -> int:
        return self.windows

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        offset = (self.start + range(self.windows)[index] * self.length) * _TOKEN.itemsize
        tokens = torch.from_numpy(np.fromfile(self.path, _TOKEN, self.length, offset=offset).astype(np.int64))
        # The model shifts the labels itself.
        return {"input_ids": tokens, "labels": tokens}


def _tokenised(files: list[Path], tokenizer: Any) -> Path:
    """The cached file of all their tokens, with the end-of-text token between files."""
    encode = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)

    def write(path: Path) -> None:
        refuse_bombs(files)
        with path.open("wb") as out:
            for i, file in enumerate(files):
                if i and tokenizer.eos_token_id is not None:
                    out.write(np.array([tokenizer.eos_token_id], _TOKEN).tobytes())
                for tokens in _tokens(file, encode):
                    out.write(np.array(tokens, _TOKEN).tobytes())
                    # Unless the allocator is set to be lean, each long text leaves holes that the next does not fill.
                    if len(tokens) > _MANY_TOKENS:
                        give_back_freed_pages()

    return built_once("tokens", (stamps(files), *tokenizer_identity(tokenizer)), ".u32", write)


def tokenizer_identity(tokenizer: Any) -> tuple[Any, ...]:
    """What cached tokens depend on."""
    # Two revisions of one name may share a vocabulary, and differ in their merges or their normaliser.
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else None
    vocabulary = sorted(tokenizer.get_vocab().items())
    return tokenizer.name_or_path, vocabulary, rules, tokenizer.eos_token_id


def _tokens(file: Path, encode: _Encode) -> Iterator[list[int]]:
    """The tokens that each run of lines gives as a whole, although a long one is never encoded at once.

    No place is safe to cut for every tokenizer. So each further piece of a line is encoded behind the end of the text
    before it, and the two are joined only where they give the same tokens. Otherwise they are encoded together.
    """
    pieces = pieces_of_text(file)
    for text in pieces:
        tokens = encode(text)
        given = 0
        while not text.endswith("\n") and (piece := next(pieces, "")):
            joint = _joint(text, tokens, piece, encode)
            if joint is not None:
                yield tokens[given : -joint.unsettled]
                text = joint.text
                tokens = joint.tokens
                given = joint.settled
                continue
            text += piece
            if len(text) > _LONGEST_UNCUT:
                raise _cannot_cut(file)
            settled = tokens[:given]
            tokens = encode(text)
            if tokens[:given] != settled:
                raise _cannot_cut(file)
        yield tokens[given:]


def _cannot_cut(file: Path) -> InputError:
    return InputError(
        f"{file} has a very long line that this tokenizer cannot take in parts without changing its "
        f"tokens. Break it into lines of up to {PIECE_CHARACTERS:,} characters, which need no cut."
    )


@dataclass(frozen=True)
class _Joint:
    """A piece behind the end of the text before it. Its first `settled` tokens belong to that text, and the others
    replace that text's last `unsettled` ones."""

    text: str
    tokens: list[int]
    settled: int
    unsettled: int


def _joint(text: str, tokens: list[int], piece: str, encode: _Encode) -> _Joint | None:
    """The middle third of the overlap must have the same tokens with the text before it, and with the piece after."""
    # In a run of digits or of one letter, only some beginnings are in step with the tokens before.
    for length in range(_OVERLAP, _OVERLAP + _LONGEST_TOKEN):
        overlap = encode(text[-length:])
        third = len(overlap) // 3
        settled = len(overlap) - third
        if third and tokens[-settled:] == overlap[-settled:]:
            following = text[-length:] + piece
            joint = _Joint(following, encode(following), settled, third)
            return joint if joint.tokens[:settled] == overlap[:settled] else None
    return None


def _is_record(line: str) -> bool:
    try:
        record = parse_json(line, "The line")
    except (ValueError, InputError):
        # One that is too long or too deep to parse shows by its beginning.
        return bool(_RECORD_START.match(line))
    return isinstance(record, dict) and not _RECORD_KEYS.isdisjoint(record)


def _refuse_records(file: Path) -> None:
    if file.suffix.lower() == ".parquet":
        raise InputError(f"{file} is a Parquet file, and not text. Unpack its text into .txt files. {_FOR_CHAT}")
    with open_text(file) as text:
        first_line = text.readline(_LONGEST_RECORD)
    if _is_record(first_line) or _RECORD_NAME.search(file.name):
        raise InputError(
            f"{file} holds JSON records, and huggingface_text would train on their braces and keys. Write the texts "
            "themselves into .txt files. " + _FOR_CHAT
        )
