"""Scores a model's answers as text, with the functions of any library."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from zerotrain.config.build import locate
from zerotrain.errors import InputError
from zerotrain.integrations.huggingface.repository import load_tokenizer
from zerotrain.language.answers import Answer

ANSWERS = "answers.jsonl"

# jiwer and scikit-learn take the truth first, and torchmetrics second. Most scores change if the two are swapped.
_TRUTH = re.compile(r"ref|target|truth|label|y_true")


class _Texts(NamedTuple):
    prompt: str
    answer: str
    reference: str | None
    is_cut: bool


class GeneratedText:
    """`scores` gives a function of all answers and all references for each name.

    A function is named as "module:function", or as a dict of that `type` and its other arguments. The first
    `samples` answers go to the log and the writers.
    """

    generates = True

    def __init__(self, tokenizer: str | dict[str, Any], scores: dict[str, Any] | None = None, samples: int = 4) -> None:
        if samples < 0:
            raise InputError(f"evaluation.metric.samples must be 0 or more, not {samples}.")
        self.tokenizer = load_tokenizer(tokenizer)
        self.functions = {name: _function(spec, name) for name, spec in (scores or {}).items()}
        self.samples = samples
        self.special = {token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special}

    def process(self, answers: Sequence[Answer], _batch: Any) -> list[_Texts]:
        return list(map(self._texts, answers))

    def compute(self, records: Sequence[_Texts]) -> dict[str, Any]:
        answers = [record.answer for record in records]
        references = [record.reference for record in records]
        if None in references:
            raise InputError('To be scored, each sample needs the tokens of its reference as "labels".')
        scores: dict[str, Any] = {}
        for name, function in self.functions.items():
            found = function(list(answers), list(references))
            if isinstance(found, Mapping):
                scores |= {f"{name}/{key}": value for key, value in found.items()}
            else:
                scores[name] = found
        matches = sum(record.answer == record.reference for record in records)
        cut = sum(record.is_cut for record in records)
        return {"exact_match": matches / len(records), "cut_answers": cut / len(records)} | scores

    def sample_texts(self, records: Sequence[_Texts]) -> list[dict[str, str]]:
        return list(map(_named, records[: self.samples]))

    def output_names(self, _method: str, _dataset: Any) -> list[str]:
        return [ANSWERS]

    def write(self, records: Sequence[_Texts], folder: Path) -> None:
        with (folder / ANSWERS).open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(_named(record), ensure_ascii=False) + "\n" for record in records)

    def _texts(self, answer: Answer) -> _Texts:
        tokens = answer.tokens
        is_cut = answer.is_cut
        # A base model's own settings do not have the end of a turn as a place to stop.
        ending = answer.reference[-1] if answer.reference else None
        if ending in self.special and ending in tokens:
            tokens = tokens[: tokens.index(ending)]
            is_cut = False
        reference = None if answer.reference is None else self._decode(answer.reference)
        return _Texts(self._decode(answer.prompt), self._decode(tokens), reference, is_cut)

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True).strip()


def _named(record: _Texts) -> dict[str, str]:
    texts = {"prompt": record.prompt or None, "answer": record.answer, "reference": record.reference}
    return {name: text for name, text in texts.items() if text is not None}


def _function(spec: Any, name: str) -> Callable[[list[str], list[Any]], Any]:
    """As one that takes the answers first."""
    key = f"evaluation.metric.scores.{name}"
    arguments = dict(spec) if isinstance(spec, Mapping) else {"type": spec}
    function = arguments.pop("type", None)
    if isinstance(function, str):
        function = locate(function, key)
    if not callable(function) or inspect.isclass(function):
        raise InputError(
            f"{key} must name a function of the answers and the references, such as "
            '"torchmetrics.functional.text:word_error_rate".'
        )
    signature = inspect.signature(function)
    try:
        bound = signature.bind([], [], **arguments)
    except TypeError as error:
        raise InputError(f"{key} cannot be called with the answers, the references and its keys: {error}.") from None
    call = functools.partial(function, **arguments)
    if _TRUTH.match(next(iter(bound.arguments))):
        return lambda answers, references: call(references, answers)
    return call
