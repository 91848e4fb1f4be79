"""What each engine's adapter provides. Everything else about a step is shared, in engine.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from zerotrain.config.schema import EngineConfig, OptimizerConfig
from zerotrain.engines import optimizers
from zerotrain.engines.gating.gates import Gate
from zerotrain.errors import InputError
from zerotrain.runtime import devices, ranks

# By parameter name, where this rank's piece starts and stops.
Runs = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class Setup:
    """What an adapter is built from."""

    root: Gate
    engine: EngineConfig
    optimizer: OptimizerConfig
    named_groups: optimizers.Groups
    # Makes a gate's parameters whole. Call it once per gate, just before the engine takes them.
    # The runs are those of the masters that the engine will make from half weights, or None if they are not known yet.
    restore: Callable[[Gate, Runs | None], None]
    # Departures from what was asked. They are shown at the start, and kept in run.json.
    notes: list[str] = field(default_factory=list)

    @property
    def options(self) -> dict[str, Any]:
        """The user's pass-through settings for this engine."""
        return dict(self.engine.options.get(self.engine.backend or "torch", {}))

    @property
    def bucket_elements(self) -> int:
        return max(self.engine.bucket_bytes // (2 if self.engine.half_weights else 4), 1)

    @property
    def overlap(self) -> bool:
        """Whether to overlap through device streams, which a CPU lacks."""
        return self.engine.overlap and devices.on_gpu()

    def call_with_options(self, function: Callable[..., Any], *args: Any, **defaults: Any) -> Any:
        """Call one of the engine's constructors, with the user's pass-through settings over `defaults`."""
        try:
            return function(*args, **(defaults | self.options))
        except TypeError as error:
            if not any(repr(key) in str(error) for key in self.options):
                raise
            raise InputError(f"engine.options.{self.engine.backend} at zero={self.engine.zero}: {error}") from None

    def groups(self, parameters: dict[str, torch.Tensor] | None = None) -> optimizers.Groups:
        """The optimizer's groups, by default over the parameters as the engine now holds them."""
        parameters = parameters or self.root.all_parameters()
        return [
            {
                **group,
                "params": [parameters[name] for name in group["params"]],
                "lr": self.optimizer.lr * group["lr_scale"],
            }
            for group in self.named_groups
        ]

    def torch_optimizer(self, parameters: dict[str, torch.Tensor] | None = None) -> torch.optim.Optimizer:
        cls, arguments = optimizers.torch_optimizer(self.optimizer)
        return cls(self.groups(parameters), **arguments)

    def without_kernel(self, name: str, reason: str) -> torch.optim.Optimizer:
        self.notes.append(f"{name} is not available, as {reason}. Training uses torch's fused Adam.")
        return self.torch_optimizer()


@dataclass(frozen=True)
class Piece:
    """The run of a flattened parameter that this rank updates."""

    start: int
    # A flat view of the fp32 master weights.
    weight: torch.Tensor
    # The optimizer's own parameter that holds this run, at `offset`. None for a frozen parameter.
    holder: torch.Tensor | None
    offset: int = 0
    # Every rank holds and updates the whole parameter.
    replicated: bool = False


class Adapter(ABC):
    """One engine at one stage. The engine's own clipping, loss scaling and overflow checks are off."""

    description: str
    # The optimizer that computes the update, inside whatever the engine wraps around it.
    optimizer: torch.optim.Optimizer

    @abstractmethod
    def forward(self, token: torch.Tensor, last: bool) -> torch.Tensor:
        """Call the root gate. `last` tells that this micro-batch completes the step."""

    @abstractmethod
    def backward(self, loss: torch.Tensor, last: bool) -> None:
        """Add this micro-batch's gradients. After the last one they are averaged over the ranks."""

    @abstractmethod
    def pieces(self) -> dict[str, Piece]:
        """This rank's pieces by parameter name, valid until the next pass."""

    @abstractmethod
    def gradients(self) -> dict[str, torch.Tensor]:
        """Flat views of the averaged gradients, one for each trainable piece."""

    @abstractmethod
    def update(self) -> None:
        """Step the optimizer, bring the working weights up to date, and clear the gradients."""

    @abstractmethod
    def discard(self) -> None:
        """Clear the gradients and change nothing else."""

    def refresh(self) -> None:  # noqa: B027
        """Bring the working weights up to date after the masters were written."""

    def close(self) -> None:  # noqa: B027
        """Release what would outlive the adapter."""

    @property
    def param_groups(self) -> optimizers.Groups:
        """Where the rate and the momentum are set."""
        return self.optimizer.param_groups

    def scale_gradients(self, factor: float, step_arguments: dict[str, Any]) -> None:
        """Unscale and clip, as the optimizer is about to step. By then the gradients are in fp32."""
        gradients = [p.grad for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]
        if gradients:
            torch._foreach_mul_([local(gradient) for gradient in gradients], factor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, or a plain tensor itself, outside autograd."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def flat(tensor: torch.Tensor | None) -> torch.Tensor:
    assert tensor is not None
    return local(tensor).view(-1)


def even_runs(gate: Gate) -> Runs:
    return {name: ranks.even_share(shape.numel()) for name, shape in gate.shapes.items()}


def even_piece(padded: torch.Tensor, numel: int, rank: int, holder: torch.Tensor | None, offset: int = 0) -> Piece:
    """The piece in `padded`, when every rank holds an equal run and the last ones end in padding."""
    start = min(rank * len(padded), numel)
    return Piece(start, padded[: numel - start], holder, offset)
