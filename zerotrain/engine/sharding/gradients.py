"""What a step does to the averaged gradients, on the pieces that this rank has of them."""

from collections.abc import Container, Mapping

import torch

from zerotrain.engine.sharding.placement import Placement
from zerotrain.runtime.mesh import ranks
from zerotrain.torch_internals import foreach_norm

Gradients = Mapping[str, torch.Tensor]

# fp32 sums lose digits over longer runs than this.
_NORM_CHUNK = 2**20


def mask(gradients: Gradients, masks: Mapping[str, torch.Tensor]) -> None:
    for name, alive in masks.items():
        if name in gradients:
            gradients[name].masked_fill_(~alive.to(gradients[name].device), 0)


def sum_of_squares(gradients: Gradients, replicated: Container[str]) -> torch.Tensor:
    """Over the gradients that this rank answers for."""
    chunks: list[torch.Tensor] = []
    for name, gradient in gradients.items():
        owned = gradient[slice(*ranks.even_share(len(gradient)))] if name in replicated else gradient
        chunks += owned.split(_NORM_CHUNK) if owned.numel() > _NORM_CHUNK else [owned]
    if not chunks:
        return torch.zeros(())
    return torch.stack(foreach_norm(chunks, 2, dtype=torch.float32)).double().square().sum()


def through_hooks(
    gradients: Gradients, placement: Placement, used: set[str], masks: Mapping[str, torch.Tensor], scale: float
) -> float:
    """Let the user's hooks change the whole gradients. Return the new sum of squares over all ranks."""
    pieces = placement.held_pieces()
    hooked = set[str]().union(*ranks.all_gather_object(placement.hooks.names))
    for name in sorted(hooked & used):
        piece = pieces[name]
        own = gradients.get(name, torch.empty(0))
        with torch.no_grad():
            whole = placement.hooks.apply(name, placement.joined({name: own})[name] / scale)
            own.copy_(whole.reshape(-1)[piece.start : piece.stop] * scale)
        if placement.gathers:
            placement.writes.meet()
    mask(gradients, masks)
    return ranks.all_sum(float(sum_of_squares(gradients, placement.replicated)))[0]


def clamp(gradients: Gradients, limit: float) -> None:
    for gradient in gradients.values():
        within = min(limit, torch.finfo(gradient.dtype).max)
        gradient.clamp_(-within, within)
