"""What the loss of each kind of head is a mean over, so that the parts of a batch add up to the joined batch.

`miscount` checks a head's counts against what the model really divided by, which autograd has recorded.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import functional

from zerotrain.errors import InputError
from zerotrain.torch_internals import saved_by

Batch = Mapping[str, Any]
Counts = float | dict[str, float] | None
Terms = dict[str, torch.Tensor]

NO_LABEL = -100
_LINEAR = ("AddBackward", "ToCopyBackward", "ViewBackward", "SqueezeBackward", "CloneBackward")
_SCALING = ("MulBackward", "DivBackward")
_PLAIN_MEANS = ("MseLossBackward", "BinaryCrossEntropyWithLogitsBackward", "MeanBackward")


class Head:
    """A mean over the samples."""

    # The counts that stand for a cross-entropy's divisor, which `miscount` can read back. "loss" is a lone count.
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
        is_shifted_already = self.shifted and batch.get("shift_labels") is not None
        labels = batch.get("shift_labels" if is_shifted_already else "labels")
        if not isinstance(labels, torch.Tensor):
            return super().count(batch)
        if self.ignored is None or labels.is_floating_point():
            return labels.numel()
        if self.shifted and not is_shifted_already:
            labels = labels[:, 1:]
        return int(labels.ne(self.ignored).sum())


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


class Objects(Head):
    """It matches queries to objects, and divides every term by the number of objects, as with a focal loss."""

    def count(self, batch: Batch) -> Counts:
        return sum(_objects(batch))


class Queries(Head):
    """It matches queries to objects, as DETR and MaskFormer do.

    The class term is a weighted mean over the queries. The other terms are divided by the number of objects.
    """

    audited = ("class_loss",)

    def __init__(self, queries: int, no_object_weight: float) -> None:
        self.queries = queries
        self.no_object_weight = no_object_weight

    def count(self, batch: Batch) -> Counts:
        objects = _objects(batch)
        matched = sum(min(count, self.queries) for count in objects)
        unmatched = len(objects) * self.queries - matched
        return {"class_loss": matched + self.no_object_weight * unmatched, "object_loss": sum(objects)}


class BoxQueries(Queries):
    def __init__(self, config: Any) -> None:
        queries = getattr(config, "num_queries", None) or config.num_detection_tokens
        super().__init__(queries, config.eos_coefficient)
        self.config = config

    def run(self, forward: Callable[[Batch], Any], batch: Batch) -> tuple[Any, Terms]:
        output = forward(batch)
        classes = []
        others = []
        for name, term in output["loss_dict"].items():
            if not name.startswith("loss_"):
                continue
            kind = name.split("_")[1]
            if kind == "ce":
                classes.append(term)
            else:
                others.append(term * getattr(self.config, f"{kind}_loss_coefficient"))
        return output, _terms(classes, others)


class MaskQueries(Queries):
    def __init__(self, config: Any, criterion: torch.nn.Module) -> None:
        queries = getattr(config, "num_queries", None) or config.decoder_config.num_queries
        super().__init__(queries, config.no_object_weight)
        self.criterion = criterion

    def run(self, forward: Callable[[Batch], Any], batch: Batch) -> tuple[Any, Terms]:
        # The output holds only the total. The model multiplies the criterion's terms by their weights in place.
        found: list[tuple[str, torch.Tensor]] = []
        with self.criterion.register_forward_hook(lambda _module, _inputs, terms: found.extend(terms.items())):
            output = forward(batch)
        classes = [term for name, term in found if "cross_entropy" in name]
        others = [term for name, term in found if "cross_entropy" not in name]
        return output, _terms(classes, others)


@contextlib.contextmanager
def counting_own_objects() -> Iterator[None]:
    """Once anything has initialised accelerate, these losses divide by a count that they take from all ranks."""
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    if state is None or not state._shared_state:
        yield
        return
    shared = state._shared_state
    state._shared_state = {}
    try:
        yield
    finally:
        state._shared_state = shared


def _terms(classes: list[torch.Tensor], others: list[torch.Tensor]) -> Terms:
    return {"class_loss": sum(classes[1:], classes[0]), "object_loss": sum(others[1:], others[0])}


def _objects(batch: Batch) -> list[int]:
    """Their number in each image."""
    labels = argument(batch, "class_labels", "labels")
    if isinstance(labels, Mapping):
        raise InputError(
            'The model takes "labels" as a list with one dict for each image, and the batch has a single dict. '
            "Give the data set a `collate(samples)` method that stacks the images and leaves the labels in a list."
        )
    return [len(image["class_labels"] if isinstance(image, Mapping) else image) for image in labels]


def miscount(head: Head, batch: Batch, terms: Terms) -> str | None:
    """What is wrong with the counts of this batch, if anything."""
    counts = head.count(batch)
    for name in head.audited:
        count = counts[name] if isinstance(counts, dict) else counts
        summands = list(_summands(terms[name].grad_fn))
        for node in summands:
            if node.name().startswith(("NllLoss", "LinearCrossEntropy")):
                divisor = node.counted.float() if hasattr(node, "counted") else saved_by(node, "total_weight")
                precision = max(torch.finfo(divisor.dtype).eps, 1e-4)
                found = float(divisor)
                if not math.isclose(found, count or 0, rel_tol=precision):
                    return f"its loss is a mean over {found:g} labels where zerotrain counted {count:g}"
            elif len(summands) > 1 or not node.name().startswith(_PLAIN_MEANS):
                return "its loss has a term that is not a mean over the labels"
    return None


def adds_up(terms: Terms, loss: torch.Tensor) -> bool:
    total = torch.stack([term.detach().float().sum() for term in terms.values()]).sum()
    # Wide enough for a total that was summed in bf16.
    return bool(torch.allclose(total, loss.detach().float(), rtol=0.02, atol=1e-4, equal_nan=True))


def _summands(node: Any) -> Iterator[Any]:
    """The nodes that made the terms of a weighted sum."""
    if node is None:
        return
    inputs = [source for source, _ in node.next_functions if source is not None]
    if node.name().startswith(_LINEAR) or (node.name().startswith(_SCALING) and len(inputs) == 1):
        for source in inputs:
            yield from _summands(source)
    else:
        yield node
