"""The transforms in their order. Each wraps the `forward` that the one before left, and the gates come after all."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

from zerotrain.config.schema import EngineConfig
from zerotrain.engines.gating.lockstep import Lockstep
from zerotrain.engines.transforms.precision import keep_fp32
from zerotrain.engines.transforms.recompute import callable_modules, recompute
from zerotrain.engines.transforms.sync_bn import synchronise_norms


@dataclass
class Transformed:
    """The model, and what the rest of the engine must know of what was done to it."""

    model: nn.Module
    config: EngineConfig
    lockstep: Lockstep = field(default_factory=Lockstep)
    synchronised: set[nn.Module] = field(default_factory=set)
    recomputed: list[str] = field(default_factory=list)


def _sync_bn(done: Transformed) -> None:
    done.synchronised = synchronise_norms(done.model, done.lockstep, everywhere=done.config.sync_bn)


def _precision(done: Transformed) -> None:
    keep_fp32(done.model, done.config)


def _recompute(done: Transformed) -> None:
    done.recomputed = callable_modules(done.model, done.config.recompute, "engine.recompute")
    recompute(done.model, done.recomputed)


TRANSFORMS: list[Callable[[Transformed], None]] = [_sync_bn, _precision, _recompute]


def transform(model: nn.Module, config: EngineConfig) -> Transformed:
    done = Transformed(model, config)
    for step in TRANSFORMS:
        step(done)
    return done
