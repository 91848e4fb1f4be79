"""The three stages that refine each agent's proposals: by its own history, by the map, and by the other agents.

Proposals are (views, agents, modes, width).
"""

import math

import torch
from torch import Tensor, nn

from zerotrain.recipes.motion.layers import Stack, mlp, sinusoids
from zerotrain.recipes.motion.views import HISTORY_VALUES, LANE_ATTRIBUTES

POSITION_WIDTH = 64
POLYLINE_WIDTH = 64
# Coordinates enter in this unit. At metre scale, the LayerNorm after the first layer would keep only their bearing.
UNIT_METRES = 25.0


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
