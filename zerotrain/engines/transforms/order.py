"""The transforms in their order. Each wraps the `forward` that the one before left, and the gates come after all."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

from zerotrain.config.schema import EngineConfig
from zerotrain.engines import support
from zerotrain.engines.gating.lockstep import Lockstep
from zerotrain.engines.gating.units import Unit, choose_units
from zerotrain.engines.transforms.compile import Compiler, compile_modules
from zerotrain.engines.transforms.precision import keep_fp32
from zerotrain.engines.transforms.recompute import callable_modules, recompute
from zerotrain.engines.transforms.sync_bn import synchronise_norms


@dataclass
class Transformed:
    """The model, and what the rest of the engine must know of what was done to it."""

    model: nn.Module
    config: EngineConfig
    compilers: dict[str, Compiler]
    recomputed: list[str]
    units: list[Unit]
    lockstep: Lockstep = field(default_factory=Lockstep)
    synchronised: set[nn.Module] = field(default_factory=set)


def _sync_bn(done: Transformed) -> None:
    done.synchronised = synchronise_norms(done.model, done.lockstep, everywhere=done.config.sync_bn)


def _precision(done: Transformed) -> None:
    keep_fp32(done.model, done.config)


def _compile(done: Transformed) -> None:
    gated = [name for unit in done.units for name in unit] if support.gathers_weights(done.config) else []
    compile_modules(done.model, done.compilers, [*gated, *done.recomputed])


def _recompute(done: Transformed) -> None:
    recompute(done.model, done.recomputed)


TRANSFORMS: list[Callable[[Transformed], None]] = [_sync_bn, _precision, _compile, _recompute]


def transform(model: nn.Module, config: EngineConfig, compilers: dict[str, Compiler]) -> Transformed:
    """`compilers` are the user's own, by module."""
    named: dict[str, Compiler] = dict.fromkeys(callable_modules(model, config.compile, "engine.compile"), torch.compile)
    recomputed = callable_modules(model, config.recompute, "engine.recompute")
    units = choose_units(model, config, recomputed, list(compilers))
    done = Transformed(model, config, named | compilers, recomputed, units)
    for step in TRANSFORMS:
        step(done)
    return done
