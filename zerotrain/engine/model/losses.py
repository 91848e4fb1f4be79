"""Reads what a model's forward returns, and decides which of its entries are optimised."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any, NamedTuple

import torch

from zerotrain.errors import InputError
from zerotrain.tensors.means import Mean, has_gradient
from zerotrain.torch_internals import sequence_number

_WAY_OUT = 'Name the entries to optimise, as in train.loss=["loss"].'


class Weighted(NamedTuple):
    """What one micro-batch adds to an entry of the step. `share` is its weight, unless that was found by counting."""

    amount: float
    share: float | None


@dataclass(frozen=True)
class Losses:
    """Every scalar entry by name, and the total of those in `summed`. `weighted` is known once the step has ended."""

    total: torch.Tensor
    entries: dict[str, torch.Tensor]
    summed: tuple[str, ...] = ()
    weighted: dict[str, Weighted] = field(default_factory=dict)

    def named(self) -> dict[str, torch.Tensor]:
        """The entries. A lone tensor is called "loss"."""
        return self.entries or {"loss": self.total}

    def optimised(self) -> tuple[str, ...]:
        return self.summed or ("loss",)

    def part_of_step(self) -> float:
        return sum(self.weighted[name].amount for name in self.optimised() if name in self.weighted)

    def detached(self) -> "Losses":
        return Losses(self.total.detach(), {name: value.detach() for name, value in self.entries.items()}, self.summed)


class Objective:
    """`patterns` name the entries to sum. Without them, autograd's graph tells a total from its parts."""

    def __init__(self, patterns: Sequence[str] | None = None) -> None:
        self.patterns = patterns
        # What the graph has shown so far. It decides where there is none, as in an evaluation.
        self.optimised: set[str] = set()

    def read(self, output: Any, device: torch.device, traced: bool = True, means: Sequence[Mean] = ()) -> Losses:
        """`traced` tells that the model ran with gradients on, and `means` are the global ones that it took."""
        if isinstance(output, torch.Tensor):
            self.optimised.add("loss")
            return Losses(_mean(output, "loss", device), {})
        if isinstance(output, Mapping):
            values = {str(name): value for name, value in output.items()}
            got = f"a dict of {', '.join(values)}"
        else:
            values = {}
            got = type(output).__name__
        names = self.candidates(values)
        if not names:
            wanted = f"train.loss={self.patterns}" if self.patterns else 'a "loss" key'
            raise InputError(f"The model's forward must return a tensor, or a dict with {wanted}. It returned {got}.")
        entries = {
            name: _mean(value, name, device)
            for name, value in values.items()
            if name in names or isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)
        }
        if not self.patterns:
            found = _independent({name: values[name] for name in names}, means) if traced else []
            self.optimised.update(found)
            names = found or [name for name in names if name in self.optimised] or names
        return Losses(torch.stack([entries[name] for name in names]).sum(), entries, tuple(names))

    def candidates(self, names: Any) -> list[str]:
        return [name for name in names if any(fnmatchcase(name, pattern) for pattern in self.patterns or ["*loss*"])]


def _independent(values: dict[str, Any], means: Sequence[Mean]) -> list[str]:
    """The entries that have a gradient, and that no other entry was computed from."""
    terms = {name: [term for term in _terms(value) if has_gradient(term, means)] for name, value in values.items()}
    # Of one tensor under two names, the first counts.
    names = sorted(filter(terms.get, terms), key=lambda name: name != "loss")
    if len(names) < 2:
        return names
    edges = {name: list(map(torch.autograd.graph.get_gradient_edge, terms[name])) for name in names}
    ends = {name: {(edge.node, edge.output_nr) for edge in edges[name]} for name in names}
    _refuse_hidden_total(ends)
    below = _edges_below({node for own in ends.values() for node, _ in own})
    chosen = set()
    for name in names:
        if below.isdisjoint(ends[name]):
            below |= ends[name]
            chosen.add(name)
    return [name for name in values if name in chosen]


def _edges_below(nodes: set[Any]) -> set[tuple[Any, int]]:
    """As far back as the oldest of `nodes`, unless one is a parameter's own."""
    leaves = any(hasattr(node, "variable") for node in nodes)
    oldest = 0 if leaves else min(sequence_number(node) for node in nodes)
    edges = set()
    pending = list(nodes)
    while pending:
        for edge in pending.pop().next_functions:
            if edge[0] is not None and edge not in edges and sequence_number(edge[0]) >= oldest:
                edges.add(edge)
                pending.append(edge[0])
    return edges


def _refuse_hidden_total(ends: dict[str, set[tuple[Any, int]]]) -> None:
    compiled = {
        name: {node for node, _ in own if type(node).__name__ == "CompiledFunctionBackward"}
        for name, own in ends.items()
    }
    totals = [name for name in ends if name == "loss" or "total" in name]
    for name in totals:
        others = [other for other in ends if other != name and compiled[other] & compiled[name]]
        if others:
            raise InputError(
                f'"{name}" and "{others[0]}" come from one compiled function, which hides whether one holds the other. '
                + _WAY_OUT
            )


def _terms(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [term for item in value for term in _terms(item)]
    return [value] if isinstance(value, torch.Tensor) else []


# Even an evaluation has a graph above its global means.
@torch.enable_grad()
def _mean(value: Any, name: str, device: torch.device) -> torch.Tensor:
    if isinstance(value, list | tuple):
        return sum((_mean(item, name, device) for item in value), torch.zeros((), device=device))
    if not isinstance(value, torch.Tensor | Real):
        raise InputError(f"The model's {name} must be a tensor or a list of tensors, not {type(value).__name__}.")
    number = torch.as_tensor(value).as_subclass(torch.Tensor).float()
    if number.ndim:
        number = number.mean()
    # A blocking copy would wait for the device.
    return number.to(device, non_blocking=True)
