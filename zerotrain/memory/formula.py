"""Model state per rank, by the formula of the ZeRO paper (Rajbhandari et al., 2020)."""

from dataclasses import dataclass

from zerotrain.config.schema import EngineConfig, OptimizerConfig


@dataclass(frozen=True)
class ModelState:
    """Bytes per rank, wherever they lie: offload moves them and does not shrink them."""

    weights: int
    gradients: int
    optimizer: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer


def model_state_bytes(parameters: int, ranks: int, engine: EngineConfig, optimizer: OptimizerConfig) -> ModelState:
    """Stage 1 shards the optimizer's state, 2 the gradients too, and 3 the weights. Master weights count as state."""
    working, master = (2, 4) if engine.half_weights else (4, 0)
    share = -(-parameters // ranks)

    def held(sharded_from: int) -> int:
        return share if engine.zero >= sharded_from else parameters

    return ModelState(working * held(3), working * held(2), (master + 4 * _moments(optimizer)) * held(1))


def _moments(optimizer: OptimizerConfig) -> int:
    if optimizer.type == "sgd":
        return 1 if optimizer.momentum else 0
    return 3 if optimizer.amsgrad else 2
