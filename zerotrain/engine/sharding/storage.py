"""Says where each kind of a rank's state lies: on the device, or on the host if it is offloaded.

The engines keep the weights and the gradients, so they are told what to offload. All else is kept by zerotrain, beside
the piece that it belongs to. That is not always `masters`, since a frozen parameter may stay outside the engine.
"""

import torch

from zerotrain.config.schema import EngineConfig
from zerotrain.engine.backends.contract import Offload, Piece
from zerotrain.runtime import devices


class Storage:
    def __init__(self, config: EngineConfig) -> None:
        offloads = config.offload != "none"
        self.offload = Offload(masters=offloads, weights=config.offload == "all", pinned=offloads and devices.on_gpu())
        # Where the master weights lie, and so where the update runs.
        self.masters = torch.device("cpu") if offloads else devices.current()

    def gradient(self, piece: Piece, values: torch.Tensor) -> torch.Tensor:
        """The engine's gradient of a piece, as the update takes it."""
        return values.to(piece.weight.device, torch.float32)

    def new_optimizer_state(self, piece: Piece) -> torch.Tensor:
        """A zero for each weight."""
        return torch.zeros_like(piece.weight)

    def optimizer_state(self, piece: Piece, values: torch.Tensor) -> torch.Tensor:
        """Saved values, where the optimizer keeps them."""
        return values.to(piece.weight)

    def new_average(self, piece: Piece) -> torch.Tensor:
        """It starts as a copy of the weights that this rank alone answers for."""
        return piece.own_weight().clone()

    def average(self, piece: Piece, values: torch.Tensor) -> torch.Tensor:
        return values.to(piece.weight.device)

    def mask(self, piece: Piece, alive: torch.Tensor) -> torch.Tensor:
        """A copy, since `alive` may be a view of a whole mask or of a file."""
        return alive.to(piece.weight.device, copy=True)

    def whole_weights(self, has_room: bool) -> torch.device:
        """Where the weights are put together as the engine closes."""
        return devices.current() if has_room and not self.offload.masters else torch.device("cpu")
