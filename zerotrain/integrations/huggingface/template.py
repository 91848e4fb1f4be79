"""Turns messages into tokens with a tokenizer's chat template, and marks those that the assistant wrote."""

import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zerotrain.errors import InputError
from zerotrain.inputs.text_files import open_text
from zerotrain.inputs.untrusted import MIB, Limit, check_file
from zerotrain.integrations.huggingface.messages import Message

TEMPLATE = Limit("a chat template", MIB)

_GENERATION_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_PROBE = "ZerotrainsAnswer"
_WAY_OUT = (
    "Give the data set a chat_template that has {% generation %} and {% endgeneration %} around each answer and its "
    "end, or set assistant_only_loss=False to train on every token."
)

Tools = list[Any] | None


class Marked(NamedTuple):
    """A conversation's tokens, and for each whether it is part of an answer."""

    tokens: list[int]
    trained: list[bool]


class ChatTemplate:
    """`template` is Jinja text, or a file of it. It becomes the tokenizer's own, so that an export has it too.

    Each method takes the row's `place`, which its errors name.
    """

    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        self.tokenizer = tokenizer
        if template is not None:
            tokenizer.chat_template = template_text(template)
        if not tokenizer.chat_template:
            raise InputError(
                f"The tokenizer of {tokenizer.name_or_path} has no chat template. Take that of an instruction-tuned "
                "model, or give the data set a chat_template, as Jinja text or a .jinja file."
            )

    def render(self, messages: Sequence[Message], place: str, tools: Tools = None, prompt: bool = False) -> str:
        """As a `prompt`, the text ends where the assistant's next turn begins."""
        return self._apply(messages, place, tools, tokenize=False, add_generation_prompt=prompt)

    def tokens(self, messages: Sequence[Message], place: str, tools: Tools = None, prompt: bool = False) -> list[int]:
        # The template writes the special tokens itself.
        text = self.render(messages, place, tools, prompt)
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def mark(self, messages: Sequence[Message], place: str, first: int = 0, tools: Tools = None) -> Marked:
        """An answer is an assistant's turn from message `first` on: not its header, but its end-of-turn token."""
        if not self.tokenizer.is_fast:
            raise InputError(
                f"{type(self.tokenizer).__name__} cannot tell where its tokens lie in a text, so the answers cannot "
                "be found. Take a tokenizer that has a tokenizer.json, or set assistant_only_loss=False."
            )
        turns = answers(messages, first)
        if _GENERATION_MARK.search(self.tokenizer.get_chat_template(tools=tools)):
            return self._by_marks(messages, turns, place, tools)
        text = self.render(messages, place, tools)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
        trained = np.zeros(len(starts), bool)
        for turn in turns:
            start, end = self._span(messages, turn, text, place, tools)
            trained |= (ends > start) & (starts < end)
        return Marked(encoded["input_ids"], trained.tolist())

    @functools.cached_property
    def end_of_turn(self) -> str | None:
        """The first of the tokenizer's added tokens that the template writes after an answer."""
        probe = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": _PROBE}]
        _, _, after = self.render(probe, "A question and its answer").partition(_PROBE)
        added = [token for token in self.tokenizer.get_added_vocab() if token.strip() and token in after]
        return min(added, key=lambda token: (after.index(token), -len(token)), default=None)

    def _span(self, messages: Sequence[Message], turn: int, text: str, place: str, tools: Tools) -> tuple[int, int]:
        """Where a turn lies in the whole `text`. It is what the model must add to the prompt that it would be given."""
        prompt = self.render(messages[:turn], place, tools, prompt=True)
        if not text.startswith(prompt):
            raise _ambiguous(place, f"the prompt for message {turn + 1} is not the beginning of the whole conversation")
        start = len(prompt)
        so_far = self.render(messages[: turn + 1], place, tools)
        ending = self.end_of_turn
        if text.startswith(so_far) and len(so_far) > start:
            if ending and ending in so_far[start:]:
                return start, so_far.rindex(ending) + len(ending)
            return start, len(so_far)
        # Some templates write a turn in another way while it is the last, as with its reasoning or a closing token.
        if ending and so_far.count(ending, start) == 1 and ending in text[start:]:
            return start, text.index(ending, start) + len(ending)
        raise _ambiguous(place, f"nothing shows where message {turn + 1} ends")

    def _by_marks(self, messages: Sequence[Message], turns: list[int], place: str, tools: Tools) -> Marked:
        options = {"return_dict": True, "return_assistant_tokens_mask": True, "tokenizer_kwargs": {"verbose": False}}
        encoded = self._apply(messages, place, tools, **options)
        marks = list(map(bool, encoded["assistant_masks"]))
        all_turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if turns == all_turns:
            return Marked(encoded["input_ids"], marks)
        runs = [list(run) for _, run in itertools.groupby(marks)]
        marked_runs = [run for run in runs if run[0]]
        if len(marked_runs) != len(all_turns):
            raise _ambiguous(place, f"it marks {len(marked_runs)} stretches for {len(all_turns)} turns")
        for turn, run in zip(all_turns, marked_runs, strict=True):
            run[:] = [turn in turns] * len(run)
        return Marked(encoded["input_ids"], list(itertools.chain(*runs)))

    def _apply(self, messages: Sequence[Message], place: str, tools: Tools, **options: Any) -> Any:
        calls_tools = any(message.get("tool_calls") for message in messages)
        if calls_tools and "tool_calls" not in self.tokenizer.get_chat_template(tools=tools):
            raise InputError(
                f"{place} has tool_calls, which the chat template would drop. Give the data set a chat_template "
                'that writes them, or write the calls into "content".'
            )
        try:
            return self.tokenizer.apply_chat_template(list(messages), tools, **options)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"{place}: the chat template fails with {type(error).__name__}: {error}") from None


def answers(messages: Sequence[Message], first: int = 0) -> list[int]:
    """Which messages are to be learned. A greeting that opens a conversation answers nothing."""
    later = range(max(first, 1), len(messages))
    return [turn for turn in later if messages[turn]["role"] == "assistant" and messages[turn].get("weight") != 0]


def template_text(template: str) -> str:
    """`template` is Jinja text, or the path of a file of it."""
    if "{{" in template or "{%" in template:
        return template
    path = Path(template).expanduser()
    try:
        check_file(path, TEMPLATE)
    except OSError as error:
        raise InputError(f"chat_template must be Jinja text or a file of it. {path}: {error.strerror}.") from None
    with open_text(path) as text:
        return text.read(TEMPLATE.size)


def _ambiguous(place: str, reason: str) -> InputError:
    return InputError(f"{place}: the chat template does not tell which tokens are the answers: {reason}. {_WAY_OUT}")
