"""Has a transformers model answer the samples of a batch, for a metric that scores generated text."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from zerotrain.data.padding import NO_LABEL, restarts
from zerotrain.errors import InputError
from zerotrain.integrations.huggingface.tasks import takes
from zerotrain.language.answers import Answer

_USUAL_NEW_TOKENS = 256
# Whisper puts this many tokens before its answer, and other decoders one.
_LONGEST_START = 4
_OF_THE_ANSWER = ("labels", "shift_labels", "decoder_input_ids", "decoder_attention_mask", "position_ids")

Batch = Mapping[str, Any]


class Generator:
    """`settings` are arguments of `generate`."""

    def __init__(self, model: Any, settings: Mapping[str, Any]) -> None:
        if not model.can_generate():
            raise InputError(
                f"{type(model).__name__} cannot generate text. Give it a metric that scores its logits, or set "
                'model.architecture to a class such as "AutoModelForCausalLM".'
            )
        if settings.get("max_length"):
            raise InputError("Give the length of an answer as model.generation.max_new_tokens, and not as max_length.")
        if settings.get("num_return_sequences", 1) != 1 or settings.get("return_dict_in_generate"):
            raise InputError(
                "A metric scores one answer for each sample. Leave num_return_sequences and return_dict_in_generate "
                "out of model.generation."
            )
        self.model = model
        # A drawn answer would depend on the batch. The engine itself lets ranks stop at different lengths.
        self.settings = {"do_sample": False, "synced_gpus": False, **settings}
        self.new_tokens = self.settings.pop("max_new_tokens", None) or _USUAL_NEW_TOKENS
        ends = self._setting("eos_token_id")
        self.ends = set(ends if isinstance(ends, list | tuple) else [ends])

    def answers(self, batch: Batch) -> list[Answer]:
        if self.model.config.is_encoder_decoder:
            return self._decode(batch)
        if "input_ids" not in batch or "labels" not in batch:
            raise InputError(
                f'To answer, a causal model needs "input_ids" and "labels", and the batch has {", ".join(batch)}.'
            )
        if "position_ids" in batch and restarts(batch["position_ids"]):
            raise InputError("A packed sample cannot be answered. Give data.val one text to a sample.")
        rows = list(range(len(batch["input_ids"])))
        questions = [_question(batch, row) for row in rows]
        longest = max(len(places) for places, _ in questions)
        # Padding must neither move a prompt's positions nor use up its room.
        if takes(self.model, "position_ids") and self._room(longest) == self.new_tokens:
            return self._continue(batch, rows, questions)
        return [self._continue(batch, [row], [questions[row]])[0] for row in rows]

    def _continue(self, batch: Batch, rows: list[int], questions: list[tuple[torch.Tensor, list[int]]]) -> list[Answer]:
        whole = {"attention_mask": torch.ones_like(batch["input_ids"])} | _inputs(batch)
        inputs = {}
        for key, value in whole.items():
            if isinstance(value, torch.Tensor) and value.shape == batch["input_ids"].shape:
                prompts = [value[row, places].flip(0) for row, (places, _) in zip(rows, questions, strict=True)]
                inputs[key] = pad_sequence(prompts, batch_first=True).flip(1)
            else:
                inputs[key] = value if len(rows) == len(batch["input_ids"]) else value[rows[0] : rows[0] + 1]
        width = inputs["input_ids"].shape[1]
        room = self._room(width)
        if room < 1:
            raise InputError(f"A prompt of {width} tokens leaves the model no room for an answer. Lower max_length.")
        output = self.model.generate(**inputs, **self.settings, max_new_tokens=room)
        answers = []
        for row, (places, reference), tokens in zip(rows, questions, output[:, width:].tolist(), strict=True):
            answers.append(self._answer(batch["input_ids"][row, places].tolist(), tokens, reference, room))
        return answers

    def _decode(self, batch: Batch) -> list[Answer]:
        room = self._room(_LONGEST_START)
        output = self.model.generate(**_inputs(batch), **self.settings, max_new_tokens=room)
        # Whisper leaves its start out. BART's is its end-of-text token, and would end each answer at once.
        if set(output[:, :1].flatten().tolist()) == {self._start()}:
            output = output[:, 1:]
        answers = []
        for row, tokens in enumerate(output.tolist()):
            prompt = batch["input_ids"][row][_present(batch, row)].tolist() if "input_ids" in batch else []
            labels = batch["labels"][row] if "labels" in batch else None
            reference = None if labels is None else labels[labels != NO_LABEL].tolist()
            answers.append(self._answer(prompt, tokens, reference, room))
        return answers

    def _answer(self, prompt: list[int], tokens: list[int], reference: list[int] | None, room: int) -> Answer:
        for place, token in enumerate(tokens):
            if token in self.ends:
                return Answer(prompt, tokens[: place + 1], reference)
        tokens = _without_trailing(tokens, self._setting("pad_token_id"))
        return Answer(prompt, tokens, reference, is_cut=len(tokens) >= room)

    def _room(self, used: int) -> int:
        """How many tokens may follow so many."""
        config = self.model.config
        config = getattr(config, "decoder", None) or config.get_text_config()
        most = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
        return min(self.new_tokens, most - used) if most and most > 0 else self.new_tokens

    def _start(self) -> int | None:
        start = self._setting("decoder_start_token_id")
        return self._setting("bos_token_id") if start is None else start

    def _setting(self, name: str) -> Any:
        return self.settings.get(name, getattr(self.model.generation_config, name, None))


def _inputs(batch: Batch) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if key not in _OF_THE_ANSWER}


def _present(batch: Batch, row: int) -> torch.Tensor:
    """Which of a row's tokens are not padding."""
    return batch.get("attention_mask", torch.ones_like(batch["input_ids"]))[row].bool()


def _question(batch: Batch, row: int) -> tuple[torch.Tensor, list[int]]:
    """The places of the prompt's tokens, and the reference, which is the row's last run of labels."""
    places = _present(batch, row).nonzero()[:, 0]
    labels = _without_trailing(batch["labels"][row, places].tolist(), NO_LABEL)
    start = max((place + 1 for place, label in enumerate(labels) if label == NO_LABEL), default=0)
    if start < 2:
        raise InputError(
            f"A sample has no prompt to answer. Its labels must be {NO_LABEL} for the prompt's tokens and then hold "
            "the answer's, as huggingface_chat gives them with assistant_only_loss=True."
        )
    return places[:start], labels[start:]


def _without_trailing(tokens: Sequence[int], filler: int | None) -> list[int]:
    end = max((place + 1 for place, token in enumerate(tokens) if token != filler), default=0)
    return list(tokens[:end])
