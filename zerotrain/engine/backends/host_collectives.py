"""All-gather and reduce-scatter for host tensors, as exchanges between pairs of ranks.

gloo's own gather into a second buffer of the full size, and reduce a whole copy of the input on every rank.
These work in place, and send half as much to reduce. They take torch's arguments, and are done when they return.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist


class _Done:
    def wait(self) -> bool:
        return True


@torch.no_grad()
def all_gather(
    output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any = None, async_op: bool = False
) -> Any:
    group = group or dist.group.WORLD
    parts = output_tensor.view(group.size(), input_tensor.numel())
    own = parts[group.rank()].copy_(input_tensor.reshape(-1))
    for target, source in _pairs(group):
        _exchange(group, own, target, parts[source], source)
    return _Done()


@torch.no_grad()
def reduce_scatter(
    output_tensor: torch.Tensor,
    input_tensor: torch.Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    """The output may be this rank's own part of the input."""
    assert op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG)
    group = group or dist.group.WORLD
    parts = input_tensor.view(group.size(), output_tensor.numel())
    total = output_tensor.view(-1).copy_(parts[group.rank()])
    received = torch.empty_like(parts[0])
    for target, source in _pairs(group):
        _exchange(group, parts[target], target, received, source)
        total += received
    if op == dist.ReduceOp.AVG:
        total /= group.size()
    return _Done()


def _pairs(group: Any) -> Iterator[tuple[int, int]]:
    for shift in range(1, group.size()):
        yield (group.rank() + shift) % group.size(), (group.rank() - shift) % group.size()


def _exchange(group: Any, sent: torch.Tensor, target: int, received: torch.Tensor, source: int) -> None:
    if sent.numel():
        for work in (group.recv([received], source, 0), group.send([sent], target, 0)):
            work.wait()
