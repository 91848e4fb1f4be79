"""Sets `requires_grad` for a while, where an engine and the model must see it differently."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from zerotrain.torch_internals import parameter_table


@contextlib.contextmanager
def flagged(parameters: Iterable[torch.Tensor], flag: bool) -> Iterator[None]:
    changed = [parameter.requires_grad_(flag) for parameter in parameters if parameter.requires_grad != flag]
    try:
        yield
    finally:
        for parameter in changed:
            parameter.requires_grad_(not flag)


@contextlib.contextmanager
def stood_in_for(model: nn.Module, parameters: list[nn.Parameter]) -> Iterator[None]:
    """Inside, the model's modules have frozen views of these parameters."""
    views = {id(parameter): nn.Parameter(parameter.detach(), requires_grad=False) for parameter in parameters}
    tables = [parameter_table(module) for module in model.modules()] if views else []
    places = [(table, key, found) for table in tables for key, found in table.items() if id(found) in views]
    for table, key, found in places:
        table[key] = views[id(found)]
        vars(table[key])["_face"] = found
    try:
        yield
    finally:
        for table, key, found in places:
            table[key] = found
