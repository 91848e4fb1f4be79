"""What the loss of each kind of head is a mean over, so that the parts of a batch add up to the joined batch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from zerotrain.errors import InputError

Batch = Mapping[str, Any]
Counts = float | dict[str, float] | None
Terms = dict[str, torch.Tensor]

NO_LABEL = -100


class Head:
    """A mean over the samples."""

    # The counts that stand for a cross-entropy's divisor, which `audit` can read back. "loss" is a lone count.
    audited: tuple[str, ...] = ()

    def count(self, batch: Batch) -> Counts:
        return len(next(value for value in batch.values() if hasattr(value, "__len__")))

    def run(self, forward: Callable[[Batch], Any], batch: Batch) -> tuple[Any, Terms]:
        """The model's output, and the terms of its loss if their counts differ."""
        return forward(batch), {}


class Unknown(Head):
    """The engine reads what its loss is a mean over from the graph, as for any model that does not say."""

    def count(self, batch: Batch) -> Counts:
        return {}


class Summed(Head):
    def count(self, batch: Batch) -> Counts:
        return None


class Labels(Head):
    """A cross-entropy over the labels other than `ignored`, or a mean over every element of real-valued ones."""

    audited = ("loss",)

    def __init__(self, ignored: int | None = NO_LABEL, shifted: bool = False) -> None:
        self.ignored = ignored
        self.shifted = shifted

    def count(self, batch: Batch) -> Counts:
        given = self.shifted and batch.get("shift_labels") is not None
        labels = batch.get("shift_labels" if given else "labels")
        if not isinstance(labels, torch.Tensor):
            return super().count(batch)
        if self.ignored is None or labels.is_floating_point():
            return labels.numel()
        return int((labels[:, 1:] if self.shifted and not given else labels).ne(self.ignored).sum())


class Frames(Head):
    """Each frame of a recording has a one-hot label."""

    audited = ("loss",)

    def count(self, batch: Batch) -> Counts:
        return argument(batch, "labels").shape[:-1].numel()


class MaskedPatches(Head):
    def count(self, batch: Batch) -> Counts:
        return int(argument(batch, "bool_masked_pos").sum())


class Spans(Head):
    """An answer's start and end each count only if they lie inside the input, and truncation may cut off just one."""

    audited = ("start_loss", "end_loss")

    def count(self, batch: Batch) -> Counts:
        length = argument(batch, "decoder_input_ids", "inputs_embeds", "input_ids").shape[1]
        return {f"{end}_loss": int(argument(batch, f"{end}_positions").lt(length).sum()) for end in ("start", "end")}

    def run(self, forward: Callable[[Batch], Any], batch: Batch) -> tuple[Any, Terms]:
        output = forward(batch)
        terms = {}
        for end in ("start", "end"):
            logits = output[f"{end}_logits"]
            positions = argument(batch, f"{end}_positions").flatten()
            length = logits.shape[1]
            terms[f"{end}_loss"] = functional.cross_entropy(logits, positions.clamp(0, length), ignore_index=length) / 2
        return output, terms


def argument(batch: Batch, *names: str) -> Any:
    """The first of these that the batch has."""
    for name in names:
        if batch.get(name) is not None:
            return batch[name]
    raise InputError(f'The model\'s loss needs "{names[-1]}" in each sample, and the batch has {", ".join(batch)}.')
