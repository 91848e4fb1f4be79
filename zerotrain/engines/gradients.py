"""What a step does to the averaged gradients, on the pieces that this rank has of them."""

from collections.abc import Container, Mapping

import torch

from zerotrain.runtime import ranks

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
    return torch.stack(torch._foreach_norm(chunks, 2, dtype=torch.float32)).double().square().sum()


def clamp(gradients: Gradients, limit: float) -> None:
    for gradient in gradients.values():
        within = min(limit, torch.finfo(gradient.dtype).max)
        gradient.clamp_(-within, within)
