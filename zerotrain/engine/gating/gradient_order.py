"""Makes every rank deliver every gradient, in one order, to engines that keep whole parameters.

These engines fill their buckets as gradients arrive, and assume that all ranks fill them alike.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from zerotrain.engine.gating.gates import fix_priority
from zerotrain.engine.gating.graph import Edge, Graph
from zerotrain.runtime.mesh import ranks
from zerotrain.torch_internals import sequence_number, set_sequence_number


class _Last(torch.autograd.Function):
    """Depends on `parameters`, so their gradients wait for it. Those marked unused get zeros."""

    @staticmethod
    def forward(ctx: Any, unused: list[bool], token: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.unused = [p if flag else None for p, flag in zip(parameters, unused, strict=True)]
        return token.clone()

    @staticmethod
    def backward(ctx: Any, token: torch.Tensor) -> tuple[Any, ...]:
        return None, token, *(None if p is None else torch.zeros_like(p) for p in ctx.unused)


def settle_order(parameters: Sequence[torch.Tensor], graph: Graph, token: torch.Tensor) -> Any:
    """Return a token for the loss to depend on.

    If `graph` yields gradients in the same order on all ranks, those flow as usual, which keeps
    the engine's overlap and its memory savings. If not, they all wait for the end of this backward pass.
    """
    arrivals = _arrivals([*graph.used, *graph.reached], {id(parameter): i for i, parameter in enumerate(parameters)})
    events = sorted([(time, i) for i, time in arrivals.items()] + [(time, -1) for time in graph.collectives])
    signature = hash(tuple(i for _, i in events)) // 2
    same_everywhere = sum(ranks.all_max(signature, -signature)) == 0
    held = [i for i in range(len(parameters)) if i not in arrivals or not same_everywhere]
    last = _Last.apply([i not in arrivals for i in held], token, *(parameters[i] for i in held))
    set_sequence_number(last.grad_fn, 0)
    for i, (accumulator, _) in zip(held, last.grad_fn.next_functions[1:], strict=True):
        fix_priority(accumulator, i)
    return last


def _arrivals(edges: Iterable[Edge], index: dict[int, int]) -> dict[int, int]:
    """The sequence number of each parameter's oldest use, at which its gradient is complete."""
    arrivals: dict[int, int] = {}
    for node, leaf, _ in edges:
        if (i := index.get(id(leaf.variable))) is not None:
            fix_priority(leaf, i)
            arrivals[i] = min(sequence_number(node), arrivals.get(i, 2**64))
    return arrivals
