"""Heads that match queries to objects, as DETR and MaskFormer do."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from zerotrain.errors import InputError
from zerotrain.integrations.huggingface.heads import Batch, Counts, Head, Terms, argument


class Objects(Head):
    """Every term is divided by the number of objects, as with a focal loss."""

    def count(self, batch: Batch) -> Counts:
        return sum(_objects(batch))


class Queries(Head):
    """The class term is a weighted mean over the queries. The other terms are divided by the number of objects."""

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
        super().__init__(getattr(config, "num_queries", None) or config.num_detection_tokens, config.eos_coefficient)
        self.config = config

    def run(self, forward: Callable[[Batch], Any], batch: Batch) -> tuple[Any, Terms]:
        output = forward(batch)
        parts = [(name.split("_")[1], term) for name, term in output["loss_dict"].items() if name.startswith("loss_")]
        others = [term * getattr(self.config, f"{kind}_loss_coefficient") for kind, term in parts if kind != "ce"]
        return output, _terms([term for kind, term in parts if kind == "ce"], others)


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
        return output, _terms(classes, [term for name, term in found if "cross_entropy" not in name])


@contextlib.contextmanager
def counting_own_objects() -> Iterator[None]:
    """Once anything has initialised accelerate, these losses divide by a count that they take from all ranks."""
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    if state is None or not (shared := state._shared_state):
        yield
        return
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
