"""A pre-norm transformer, and the stages that refine each agent's proposals: by its history, the map and the others.

Proposals are (views, agents, modes, width). Each weight is used inside its own module's call, as ZeRO stage 3 needs.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from zerotrain.recipes.motion.views import HISTORY_VALUES, LANE_ATTRIBUTES

POSITION_WIDTH = 64
POLYLINE_WIDTH = 64
# Coordinates enter in this unit. At metre scale, the LayerNorm after the first layer would keep only their bearing.
UNIT_METRES = 25.0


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
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)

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


class HistoryStage(nn.Module):
    """Learned queries, one for each mode, read an agent's past and are then told where it stands."""

    def __init__(self, width: int, heads: int, depth: int, modes: int) -> None:
        super().__init__()
        self.width = width
        self.modes = modes
        self.embed = nn.Linear(HISTORY_VALUES, width)
        self.encoder = Stack(width, heads, depth)
        self.queries = nn.Embedding(modes, width)
        self.decoder = Stack(width, heads, depth, decoder=True)
        self.fuse = mlp(POSITION_WIDTH + width, width, width)

    def forward(self, history: Tensor, position: Tensor) -> Tensor:
        views, agents, steps, _ = history.shape
        tokens = self.embed(history.flatten(0, 1)) * math.sqrt(self.width)
        memory = self.encoder(tokens + sinusoids(steps, self.width, tokens.device).to(tokens.dtype))
        queries = self.queries(torch.arange(self.modes, device=tokens.device)).expand(views * agents, -1, -1)
        proposals = self.decoder(queries, memory).unflatten(0, (views, agents))
        return self.fuse(join_to_modes(position, proposals))


class PolylineEncoder(nn.Module):
    """One feature vector for each piece of lane, from the vectors between its points."""

    def __init__(self) -> None:
        super().__init__()
        hidden = POLYLINE_WIDTH // 2
        self.rounds = nn.ModuleList(
            nn.Sequential(nn.Linear(inputs, hidden), nn.LayerNorm(hidden), nn.ReLU())
            for inputs in (4 + LANE_ATTRIBUTES, POLYLINE_WIDTH)
        )

    def forward(self, lanes: Tensor) -> Tensor:
        points = lanes[..., :2] / UNIT_METRES
        vectors = torch.cat([points[:, :, :-1], points[:, :, 1:], lanes[:, :, 1:, 2:]], dim=-1)
        for layer in self.rounds:
            vectors = layer(vectors)
            vectors = torch.cat([vectors, vectors.amax(dim=2, keepdim=True).expand_as(vectors)], dim=-1)
        return vectors.amax(dim=2)


class MapStage(nn.Module):
    """Every agent's proposals read the lanes."""

    def __init__(self, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.width = width
        self.polylines = PolylineEncoder()
        self.embed = nn.Linear(POLYLINE_WIDTH, width)
        self.encoder = Stack(width, heads, depth)
        self.decoder = Stack(width, heads, depth, decoder=True)

    def forward(self, proposals: Tensor, lanes: Tensor, lane_valid: Tensor) -> Tensor:
        memory = self.encoder(self.embed(self.polylines(lanes)) * math.sqrt(self.width), None, lane_valid)
        return self.decoder(proposals.flatten(0, 1), memory, lane_valid).reshape(proposals.shape)


class SocialStage(nn.Module):
    """Agents read each other's proposals. The result is one vector for each agent."""

    def __init__(self, width: int, heads: int, depth: int, modes: int) -> None:
        super().__init__()
        self.summarise = mlp(modes * width, width, width)
        self.fuse = mlp(POSITION_WIDTH + width, width, width)
        self.encoder = Stack(width, heads, depth)

    def forward(self, proposals: Tensor, position: Tensor, agent_valid: Tensor) -> Tensor:
        agents = self.fuse(torch.cat([position, self.summarise(proposals.flatten(2))], dim=-1))
        return self.encoder(agents, None, agent_valid)


def join_to_modes(shared: Tensor, proposals: Tensor) -> Tensor:
    """Put the same features in front of each of an agent's proposals."""
    return torch.cat([shared.unsqueeze(-2).expand(*proposals.shape[:-1], -1), proposals], dim=-1)
