"""Reads from autograd's graph which parameters a loss depends on, as torch would give those a gradient."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from zerotrain.engine.gating.sync_nodes import SYNC_NODES
from zerotrain.torch_internals import sequence_number

# A node, the leaf or the gate that it takes an input from, and which of that one's outputs it is.
Edge = tuple[Any, Any, int]
_ENDS = ("AccumulateGrad", "LendBackward")


def nodes_below(tops: Iterable[Any], stop: Callable[[Any], bool] = lambda _node: False) -> Iterator[Any]:
    """These nodes and all under them, down to the weights, or to a node for which `stop` holds."""
    pending = [top for top in tops if top is not None]
    seen = {None, *pending}
    while pending:
        node = pending.pop()
        if type(node).__name__ in _ENDS:
            continue
        yield node
        if not stop(node):
            sources = {source for source, _ in node.next_functions} - seen
            seen |= sources
            pending += sources


class Graph:
    """`used` are the edges under the loss. `reached` are those that only the chain of `tokens` leads to."""

    def __init__(self, loss: torch.Tensor, *tokens: torch.Tensor) -> None:
        self.collectives: list[int] = []
        self._seen: set[Any] = {None}
        chain = [token.grad_fn for token in tokens]
        self.used = self._walk([loss.grad_fn], chain)
        self.reached = self._walk(chain, chain) if tokens else []

    def _walk(self, pending: list[Any], chain: list[Any]) -> list[Edge]:
        edges = []
        seen = self._seen
        while pending:
            node = pending.pop()
            if node in seen:
                continue
            seen.add(node)
            kind = type(node).__name__
            inputs = node.next_functions
            if kind in SYNC_NODES:
                self.collectives.append(sequence_number(node))
                chain.append(inputs[0][0])
                inputs = inputs[1:]
            for child, output in inputs:
                if type(child).__name__ in _ENDS:
                    edges.append((node, child, output))
                else:
                    pending.append(child)
        return edges
