"""The transforms in their order. Each wraps the `forward` that the one before left, and the gates come after all."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

from zerotrain.config.schema import EngineConfig
from zerotrain.engine.backends import support
from zerotrain.engine.gating.lockstep import Lockstep
from zerotrain.engine.gating.units import Unit, choose_units
from zerotrain.engine.transforms.compile import compile_modules
from zerotrain.engine.transforms.precision import keep_fp32
from zerotrain.engine.transforms.recompute import callable_modules, recompute
from zerotrain.engine.transforms.sync_bn import synchronise_norms
from zerotrain.errors import InputError
from zerotrain.protocols import has
from zerotrain.runtime.mesh import ranks
from zerotrain.torch_internals import Compiler, allows_no_break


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
    everywhere = done.config.synchronises_norms(ranks.size())
    done.synchronised = synchronise_norms(done.model, done.lockstep, everywhere)


def _precision(done: Transformed) -> None:
    keep_fp32(done.model, done.config)


def _compile(done: Transformed) -> None:
    gated = [name for unit in done.units for name in unit] if support.gathers_weights(done.config) else []
    for name, compiler in done.compilers.items():
        inside = [module for module in done.model.get_submodule(name).modules() if module in done.synchronised]
        if allows_no_break(compiler) and any(module.training for module in inside):
            raise InputError(
                f"{name or 'The model'} is compiled with fullgraph=True, and no graph can span a BatchNorm that is "
                "synchronised over the ranks. Leave out fullgraph, or set engine.sync_bn=False."
            )
    is_split = ranks.size() * done.config.accumulate > 1
    counts_labels = is_split and not has(done.model, "loss_weight")
    compile_modules(done.model, done.compilers, [*gated, *done.recomputed], counts_labels)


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
