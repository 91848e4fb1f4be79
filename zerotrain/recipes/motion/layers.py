"""A pre-norm transformer whose weights are each used inside their own module's call, as ZeRO stage 3 needs."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.LayerNorm(hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def feed_forward(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))


def sinusoids(length: int, width: int, device: torch.device) -> Tensor:
    """The fixed (length, width) position code."""
    rates = 10_000 ** -(torch.arange(0, width, 2, device=device) / width)
    angles = torch.arange(length, device=device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width]


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))

    def forward(self, tokens: Tensor, memory: Tensor, valid: Tensor | None) -> Tensor:
        """Runs of consecutive rows of `tokens` share a row of `memory`, which is thus projected only once."""
        queries = tokens.reshape(len(memory), -1, tokens.shape[-1])
        query, key, value = (
            projected.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for projected in (self.query(queries), self.key(memory), self.value(memory))
        )
        mask = None if valid is None else valid[:, None, None]
        mixed = functional.scaled_dot_product_attention(query, key, value, attn_mask=mask)
        return self.output(mixed.transpose(1, 2).reshape(tokens.shape))


class Layer(nn.Module):
    """Self-attention, then attention to a memory if this is a decoder's layer, then a feed-forward block."""

    def __init__(self, width: int, heads: int, decoder: bool) -> None:
        super().__init__()
        self.self_norm = nn.LayerNorm(width)
        self.self_attention = Attention(width, heads)
        if decoder:
            self.cross_norm = nn.LayerNorm(width)
            self.cross_attention = Attention(width, heads)
        self.feed_norm = nn.LayerNorm(width)
        self.feed_forward = feed_forward(width)

    def forward(self, tokens: Tensor, memory: Tensor | None, valid: Tensor | None) -> Tensor:
        normed = self.self_norm(tokens)
        tokens = tokens + self.self_attention(normed, normed, valid if memory is None else None)
        if memory is not None:
            tokens = tokens + self.cross_attention(self.cross_norm(tokens), memory, valid)
        return tokens + self.feed_forward(self.feed_norm(tokens))


class Stack(nn.Module):
    """An encoder or a decoder. `valid` marks the real entries of an encoder's tokens, or of a decoder's memory."""

    def __init__(self, width: int, heads: int, depth: int, decoder: bool = False) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(width, heads, decoder) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, memory: Tensor | None = None, valid: Tensor | None = None) -> Tensor:
        for layer in self.layers:
            tokens = layer(tokens, memory, valid)
        return self.norm(tokens)
