"""Conversations as samples for a causal language model."""

import copy
import functools
import itertools
from array import array
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from zerotrain.data.padding import NO_LABEL, collate_with_padding
from zerotrain.errors import InputError
from zerotrain.integrations.huggingface.messages import conversation_of
from zerotrain.integrations.huggingface.repository import load_tokenizer
from zerotrain.integrations.huggingface.rows import Row, read_rows
from zerotrain.integrations.huggingface.split import SplitOfRows
from zerotrain.integrations.huggingface.template import ChatTemplate, Marked, answers
from zerotrain.integrations.huggingface.text import tokenizer_identity
from zerotrain.language.packing import pack
from zerotrain.language.prompts import Prompts, refuse_a_split
from zerotrain.utils.cache import built_once, stamps
from zerotrain.utils.phrases import many

# The cached file holds every row's tokens, then where each row begins and where the last ends, then the rows' count.
_CACHE_VERSION = 1
_TOKEN = np.dtype("<u4")
_OFFSET = np.dtype("<i8")
_TRAINED_BIT = 1 << 31


class Conversations(SplitOfRows):
    """`root` has rows of `messages`, or of `prompt` and `completion`. The last `val_fraction` of them is "val".

    A conversation is cut after `max_length` tokens. With `packing`, a sample holds as many whole ones as fit.
    `chat_template` takes the place of the tokenizer's own, as Jinja text or a file of it.
    """

    def __init__(
        self,
        root: str,
        tokenizer: str | dict[str, Any],
        max_length: int = 2048,
        packing: bool = False,
        assistant_only_loss: bool = True,
        split: str = "train",
        val_fraction: float = 0.1,
        chat_template: str | None = None,
    ) -> None:
        super().__init__(root, tokenizer, max_length, split, val_fraction)
        self.path = _tokenised(self.files, ChatTemplate(self.tokenizer, chat_template), assistant_only_loss)
        self.offsets = _offsets(self.path)
        self.choose_rows(len(self.offsets) - 1)
        self.lengths = np.diff(self.offsets)
        self.kept, self.trained_tokens = self._count_trained()
        if not self.kept:
            raise InputError(
                f'Nothing in the split "{split}" of {root} would be trained. {" ".join(self._left_out())} '
                "Give rows in which the assistant answers, or raise max_length."
            )
        self.packs = None
        if packing:
            lengths = self.lengths[self.kept].clip(max=max_length).tolist()
            self.packs = [[self.kept[index] for index in indices] for indices in pack(lengths, max_length)]

    @classmethod
    def for_inputs(
        cls, inputs: Path | None, *, tokenizer: str | dict[str, Any], chat_template: str | None, **_settings: Any
    ) -> Prompts:
        """Each text file is a user's message."""
        template = ChatTemplate(load_tokenizer(tokenizer), chat_template)

        def encode(text: str) -> list[int]:
            return template.tokens([{"role": "user", "content": text}], str(inputs), prompt=True)

        decode = functools.partial(template.tokenizer.decode, skip_special_tokens=True)
        return Prompts(refuse_a_split(inputs), encode, decode)

    def __len__(self) -> int:
        return len(self.packs or self.kept)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        rows = self.packs[index] if self.packs else [self.kept[index]]
        parts = [self._read(row) for row in rows]
        coded = torch.from_numpy(np.concatenate(parts).astype(np.int64))
        tokens = coded & ~_TRAINED_BIT
        # The model shifts the labels itself.
        sample = {"input_ids": tokens, "labels": tokens.masked_fill(coded < _TRAINED_BIT, NO_LABEL)}
        if self.packs:
            return sample | {"position_ids": torch.cat([torch.arange(len(part)) for part in parts])}
        return sample | {"attention_mask": torch.ones_like(tokens)}

    def collate(self, samples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        return collate_with_padding(samples)

    def largest_sample(self) -> int:
        lengths = self.lengths.clip(max=self.max_length)
        if self.packs:
            return int(np.argmax([lengths[rows].sum() for rows in self.packs]))
        return int(lengths[self.kept].argmax())

    def for_evaluation(self) -> Self:
        """One conversation to a sample, so that each gets an answer. The loss is the same."""
        unpacked = copy.copy(self)
        unpacked.packs = None
        return unpacked

    def survey(self, _training: bool) -> str:
        lengths = self.lengths[self.kept]
        tokens = int(lengths.clip(max=self.max_length).sum())
        lines = [
            f"{many(len(self.kept), 'conversation')} from rows {self.rows.start + 1:,} to {self.rows.stop:,} of "
            f"{len(self.lengths):,}, with {many(tokens, 'token')}, of which {self.trained_tokens:,} are trained."
        ]
        if self.packs:
            fullness = tokens / (len(self.packs) * self.max_length)
            lines.append(f"They are packed into {many(len(self.packs), 'sample')}, {fullness:.0%} full.")
        cut = int((lengths > self.max_length).sum())
        if cut:
            lines.append(
                f"Cut at max_length={self.max_length}: {many(cut, 'conversation')}, by "
                f"{many(int(lengths.sum()) - tokens, 'token')} in all. The longest has {int(lengths.max()):,}."
            )
        return "\n".join([*lines, *self._left_out()])

    def show_sample(self, index: int) -> str:
        sample = self[index]
        pairs = zip(sample["input_ids"].tolist(), sample["labels"].ne(NO_LABEL).tolist(), strict=True)
        lines = []
        for is_trained, run in itertools.groupby(pairs, lambda pair: pair[1]):
            text = self.shown([token for token, _ in run])
            lines.append(f"{'trained' if is_trained else 'context'}  {text}")
        return "\n".join(lines)

    def _read(self, row: int) -> np.ndarray:
        length = min(int(self.lengths[row]), self.max_length)
        return np.fromfile(self.path, _TOKEN, length, offset=int(self.offsets[row]) * _TOKEN.itemsize)

    def _count_trained(self) -> tuple[list[int], int]:
        """The rows that have trained tokens before the cut, and the number of those tokens."""
        kept = []
        total = 0
        with self.path.open("rb") as file:
            file.seek(int(self.offsets[self.rows.start]) * _TOKEN.itemsize)
            for row in self.rows:
                coded = np.frombuffer(file.read(int(self.lengths[row]) * _TOKEN.itemsize), _TOKEN)
                trained = int(np.count_nonzero(coded[: self.max_length] >= _TRAINED_BIT))
                total += trained
                if trained:
                    kept.append(row)
        return kept, total

    def _left_out(self) -> list[str]:
        unanswered = int((self.lengths[self.rows.start : self.rows.stop] == 0).sum())
        too_late = len(self.rows) - len(self.kept) - unanswered
        reasons = {"with no answer": unanswered, f"with no answer before max_length={self.max_length}": too_late}
        return [f"Left out: {many(count, 'row')} {reason}." for reason, count in reasons.items() if count]


def _tokenised(files: list[Path], template: ChatTemplate, assistant_only: bool) -> Path:
    """The cached file of all their rows. A row that teaches nothing has no tokens."""

    def write(path: Path) -> None:
        offsets = array("q", [0])
        with path.open("wb") as out:
            for row in read_rows(files):
                marked = _marked(row, template, assistant_only)
                coded = np.array(marked.tokens, _TOKEN)
                # Nothing comes before the first token. In a pack, the end of another conversation would predict it.
                coded[1:][np.array(marked.trained[1:], bool)] |= _TRAINED_BIT
                out.write(coded.tobytes())
                offsets.append(offsets[-1] + len(coded))
            out.write(np.array([*offsets, len(offsets) - 1], _OFFSET).tobytes())

    tokenizer = template.tokenizer
    rendering = tokenizer.chat_template, tokenizer.special_tokens_map, assistant_only
    identity = _CACHE_VERSION, stamps(files), tokenizer_identity(tokenizer), rendering
    return built_once("conversations", identity, ".u32", write)


def _marked(row: Row, template: ChatTemplate, assistant_only: bool) -> Marked:
    messages, first, tools = conversation_of(row)
    if not assistant_only:
        tokens = template.tokens(messages, row.place, tools)
        return Marked(tokens, [True] * len(tokens))
    turns = [messages[turn] for turn in answers(messages, first)]
    # Empty answers alone would teach the model to say nothing.
    if not any(turn["content"].strip() or turn.get("tool_calls") for turn in turns):
        return Marked([], [])
    return template.mark(messages, row.place, first, tools)


def _offsets(path: Path) -> np.ndarray:
    end = path.stat().st_size - _OFFSET.itemsize
    count = int(np.fromfile(path, _OFFSET, 1, offset=end)[0]) + 1
    return np.fromfile(path, _OFFSET, count, offset=end - count * _OFFSET.itemsize)
