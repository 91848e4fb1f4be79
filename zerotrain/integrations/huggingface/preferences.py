"""Rows of a prompt, a chosen and a rejected answer, as pairs of token sequences for DPO."""

import array
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from zerotrain.errors import InputError
from zerotrain.integrations.huggingface.chat import Conversations
from zerotrain.integrations.huggingface.messages import Message, messages_of, tools_of
from zerotrain.integrations.huggingface.repository import load_tokenizer
from zerotrain.integrations.huggingface.rows import Row, brief, read_rows
from zerotrain.integrations.huggingface.split import SplitOfRows
from zerotrain.integrations.huggingface.template import ChatTemplate, template_text
from zerotrain.integrations.huggingface.text import tokenizer_identity
from zerotrain.language.prompts import Prompts, refuse_a_split
from zerotrain.utils.cache import built_once, stamps
from zerotrain.utils.phrases import many

_ANSWERS = ("chosen", "rejected")
_PARTS = ("prompt_ids", "chosen_ids", "rejected_ids")
_TOKEN = np.dtype("<u4")
_CACHE_VERSION = 1


class _Pair(NamedTuple):
    prompt: list[int]
    chosen: list[int]
    rejected: list[int]
    is_plain_text: bool


class Preferences(SplitOfRows):
    """`root` is a file of rows, or a folder of them. The last `val_fraction` of the rows is the "val" split.

    Rows of three texts are joined as they are, unless `text_as_messages` or a `chat_template` is given.
    """

    def __init__(
        self,
        root: str,
        tokenizer: str | dict[str, Any],
        max_length: int = 1024,
        split: str = "train",
        val_fraction: float = 0.1,
        text_as_messages: bool = False,
        chat_template: str | None = None,
    ) -> None:
        super().__init__(root, tokenizer, max_length, split, val_fraction)
        self.path = _Encoder(self.tokenizer, chat_template, text_as_messages).cached(self.files)
        table, starts = _read_table(self.path)
        self.choose_rows(len(table))
        rows = np.array(self.rows, np.int64)
        kept = rows[table[rows, 0] < max_length]
        if not len(kept):
            raise InputError(
                f'In the split "{split}" of {root}, every prompt fills max_length={max_length}. Raise max_length.'
            )
        self._left_out = len(rows) - len(kept)
        self._table = table[kept]
        self._starts = starts[kept]

    @classmethod
    def for_inputs(
        cls, inputs: Path | None, *, tokenizer: str | dict[str, Any], chat_template: str | None, **_settings: Any
    ) -> Prompts:
        """Each text file is a user's message, or with no chat template a text to continue."""
        built = load_tokenizer(tokenizer)
        if chat_template or built.chat_template:
            return Conversations.for_inputs(inputs, tokenizer=tokenizer, chat_template=chat_template)
        return Prompts(refuse_a_split(inputs), built.encode, functools.partial(built.decode, skip_special_tokens=True))

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        lengths = self._table[index, : len(_PARTS)].tolist()
        tokens = np.fromfile(self.path, _TOKEN, sum(lengths), offset=int(self._starts[index]) * _TOKEN.itemsize)
        prompt, chosen, rejected = torch.from_numpy(tokens.astype(np.int64)).split(lengths)
        room = self.max_length - len(prompt)
        return dict(zip(_PARTS, (prompt, chosen[:room], rejected[:room]), strict=True))

    def collate(self, samples: Sequence[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """Each tensor is (pairs, 2, tokens), so that no cut of a batch parts a pair. No token sees the padding."""
        longest = max(len(sample["prompt_ids"]) + len(sample[key]) for sample in samples for key in _PARTS[1:])
        input_ids = torch.zeros(len(samples), 2, longest, dtype=torch.int64)
        attention_mask = torch.zeros_like(input_ids)
        completion_mask = torch.zeros_like(input_ids)
        for i, sample in enumerate(samples):
            for side, key in enumerate(_PARTS[1:]):
                tokens = torch.cat([sample["prompt_ids"], sample[key]])
                input_ids[i, side, : len(tokens)] = tokens
                attention_mask[i, side, : len(tokens)] = 1
                completion_mask[i, side, len(sample["prompt_ids"]) : len(tokens)] = 1
        return {"input_ids": input_ids, "attention_mask": attention_mask, "completion_mask": completion_mask}

    def sample_size(self, index: int) -> float:
        prompt, chosen, rejected = self._table[index, : len(_PARTS)].tolist()
        return min(prompt + max(chosen, rejected), self.max_length)

    def largest_sample(self) -> int:
        return max(range(len(self)), key=self.sample_size)

    def show_sample(self, index: int) -> str:
        return "\n".join(f"{key.removesuffix('_ids'):10}{self.shown(tokens)}" for key, tokens in self[index].items())

    def survey(self, training: bool) -> str:
        prompt, chosen, rejected, shared, is_plain_text = self._table.T
        longer = np.maximum(chosen, rejected)
        room = self.max_length - prompt
        alike = int((shared >= np.minimum(longer, room)).sum())
        if training and alike == len(self):
            raise InputError(
                f"In no pair do chosen and rejected differ within max_length={self.max_length}, so there is nothing "
                "to learn. Check the rows, or raise max_length."
            )
        findings = {
            f"cut to {self.max_length:,} tokens": int((longer > room).sum()),
            "left out, as the prompt fills max_length": self._left_out,
            "with answers that do not differ": alike,
            "joined as plain text, with no chat template": int(is_plain_text.sum()),
        }
        counts = [f"{count:,} {what}" for what, count in findings.items() if count]
        return "; ".join([many(len(self), "pair"), *counts])


class _Encoder:
    def __init__(self, tokenizer: Any, template: str | None, text_as_messages: bool) -> None:
        self.tokenizer = tokenizer
        self.template_text = None if template is None else template_text(template)
        self.text_as_messages = text_as_messages or template is not None

    @functools.cached_property
    def template(self) -> ChatTemplate:
        """Plain text needs none."""
        return ChatTemplate(self.tokenizer, self.template_text)

    def cached(self, files: list[Path]) -> Path:
        """The file of all rows' tokens. After them come a row of numbers for each pair, and the count of the pairs."""

        def write(path: Path) -> None:
            table = array.array("I")
            count = 0
            with path.open("wb") as out:
                for row in read_rows(files):
                    prompt, chosen, rejected, is_plain_text = self.encode(row)
                    out.write(np.array(prompt + chosen + rejected, _TOKEN).tobytes())
                    table.extend([len(prompt), len(chosen), len(rejected), _shared(chosen, rejected), is_plain_text])
                    count += 1
                table.append(count)
                out.write(np.array(table, _TOKEN).tobytes())

        tokenizer = self.tokenizer
        rendering = self.template_text or tokenizer.chat_template, tokenizer.special_tokens_map, self.text_as_messages
        identity = _CACHE_VERSION, stamps(files), tokenizer_identity(tokenizer), rendering
        return built_once("preferences", identity, ".u32", write)

    def encode(self, row: Row) -> _Pair:
        fields = row.fields
        if not all(key in fields for key in _ANSWERS):
            raise _lacks_keys(row)
        are_texts = all(isinstance(fields.get(key, ""), str) for key in ("prompt", *_ANSWERS))
        is_chat = self.text_as_messages or fields.get("system") or fields.get("tools")
        is_plain_text = are_texts and not is_chat
        prompt, chosen, rejected = self._from_texts(row) if is_plain_text else self._from_messages(row)
        # A token may span the prompt's end, and then belongs to the answer.
        start = min(_shared(prompt, chosen), _shared(prompt, rejected))
        if not start:
            raise InputError(f"{row.place}: the prompt has no token of its own, from which an answer could follow.")
        return _Pair(prompt[:start], chosen[start:], rejected[start:], is_plain_text)

    def _from_texts(self, row: Row) -> list[list[int]]:
        """The tokens of the prompt alone, and of the prompt with each answer."""
        if "prompt" not in row.fields:
            raise _lacks_keys(row)
        end = self.tokenizer.eos_token or ""
        prompt, *answers = (_text(row, key) for key in ("prompt", *_ANSWERS))
        texts = [prompt, *(prompt + answer.removesuffix(end) + end for answer in answers)]
        return [self.tokenizer.encode(text, verbose=False) for text in texts]

    def _from_messages(self, row: Row) -> list[list[int]]:
        prompt, chosen, rejected = _conversations(row)
        tools = tools_of(row)
        alone = self.template.tokens(prompt, row.place, tools, prompt=True)
        return [alone, *(self.template.tokens(prompt + answer, row.place, tools) for answer in (chosen, rejected))]


def _conversations(row: Row) -> tuple[list[Message], list[Message], list[Message]]:
    """The prompt's messages, and those of each answer."""
    fields = row.fields
    chosen, rejected = (messages_of(fields[key], key, row.place, "assistant") for key in _ANSWERS)
    prompt = messages_of(fields["prompt"], "prompt", row.place) if "prompt" in fields else []
    # Many data sets give each answer as the whole conversation, with or without the prompt beside it.
    if chosen[0]["role"] != "assistant":
        count = min(_shared(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
        if count and not all(message in chosen[:count] for message in prompt):
            raise InputError(
                f'{row.place}: "chosen" begins with another conversation than "prompt" has. Give only the answers in '
                '"chosen" and "rejected", or leave out "prompt".'
            )
        prompt = chosen[:count]
        chosen = chosen[count:]
        rejected = rejected[count:]
    for key, answer in zip(_ANSWERS, (chosen, rejected), strict=True):
        if answer[0]["role"] != "assistant":
            raise InputError(
                f'{row.place}: after the prompt, "{key}" must go on with the assistant, and has the '
                f"{answer[0]['role']}. Both answers must follow the same prompt."
            )
    if not prompt:
        raise _lacks_keys(row)
    if fields.get("system") and prompt[0]["role"] != "system":
        prompt = messages_of(fields["system"], "system", row.place, "system") + prompt
    return prompt, chosen, rejected


def _text(row: Row, key: str) -> str:
    # This checks the text as it does a message's.
    (message,) = messages_of(row.fields[key], key, row.place)
    return message["content"]


def _lacks_keys(row: Row) -> InputError:
    return InputError(
        f'{row.place}: a row needs "prompt", "chosen" and "rejected". This one has {brief(list(row.fields))}.'
    )


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items the two begin with alike."""
    differing = (i for i, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _read_table(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """For each pair its three lengths, its answers' shared tokens and whether it is plain text, and where it begins."""
    numbers = np.memmap(path, _TOKEN, "r")
    width = len(_PARTS) + 2
    table = np.array(numbers[-1 - int(numbers[-1]) * width : -1], np.int64).reshape(-1, width)
    sizes = table[:, : len(_PARTS)].sum(axis=1)
    return table, sizes.cumsum() - sizes
