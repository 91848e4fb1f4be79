"""Builds the user's model and hands it to an engine."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from zerotrain.config.schema import EmaConfig, EngineConfig, OptimizerConfig
from zerotrain.engine.backends import support
from zerotrain.engine.engine import Engine
from zerotrain.engine.gating.lockstep import Lockstep
from zerotrain.engine.gating.nested import check_unsharded
from zerotrain.engine.gating.sharded_init import ShardedInit
from zerotrain.engine.gating.units import Unit, choose_units
from zerotrain.engine.model.buffers import Buffers
from zerotrain.engine.model.checks import check_built, check_frozen
from zerotrain.engine.model.entries import read_entries
from zerotrain.engine.model.modes import Modes
from zerotrain.engine.model.modules import callable_modules
from zerotrain.engine.optim.built import take_state
from zerotrain.engine.optim.rules import Rules
from zerotrain.engine.sharding.placement import Placement
from zerotrain.engine.sharding.reuse import AsBuilt
from zerotrain.engine.state.average import Average
from zerotrain.engine.state.loading import LiveSource, take_rest
from zerotrain.engine.state.state import State
from zerotrain.engine.transforms.compile import compile_modules, take_compilers
from zerotrain.engine.transforms.precision import keep_fp32
from zerotrain.engine.transforms.recompute import recompute
from zerotrain.engine.transforms.sync_bn import synchronise_norms
from zerotrain.errors import InputError
from zerotrain.protocols import Model, has, refuse_near_misses
from zerotrain.runtime import devices
from zerotrain.runtime.mesh import ranks
from zerotrain.torch_internals import BatchNormBase, Compiler, allows_no_break


def open_engine(
    build: Callable[[], Any],
    config: EngineConfig,
    optimizer: OptimizerConfig | torch.optim.Optimizer,
    blank: bool = False,
    ema: EmaConfig | None = None,
) -> Engine:
    """Call `build` for the model, and wrap it. The process must have joined its job.

    With `blank`, the caller will load all of the state_dict, so the ranks send each other no first weights.
    """
    settings: Any = OptimizerConfig.of_object(optimizer) or optimizer
    support.check(config)
    init = ShardedInit()
    in_pieces = support.gathers_weights(config) and ranks.size() > 1
    with devices.as_default(config.build_on_device), init if in_pieces else contextlib.nullcontext():
        model = build()
    if not isinstance(model, nn.Module):
        raise InputError(f"model must give a torch.nn.Module, not {type(model).__name__}.")
    check_unsharded(model)
    model, compilers = take_compilers(model)
    check_built(model)
    refuse_near_misses(model, Model, "model")
    as_built = AsBuilt(model)
    init.mapped.read_all_but(model.parameters())
    _check_scripted(model, config)
    modes = Modes(model)
    entries, _ = read_entries(model)
    _place_buffers(model)
    done = transform(model, config, compilers)
    placement = Placement(model, config, done.lockstep, done.units, as_built)
    check_frozen(placement.too_wide)
    placement.notes += _notes(model, modes.left_in_eval(), done.synchronised, config.accumulate)
    every_name = {other: name for name, entry in entries.items() for other in (name, *entry.aliases)}
    average = Average(ema) if ema else None
    state = State(model, entries, placement, Rules(settings, placement, every_name), average)
    if not state.trainable():
        raise InputError("The model has no trainable parameter.")
    earlier = take_state(settings.built, placement.originals) if settings.built else {}
    state.trained = set(earlier)
    placement.hold(state.trainable() | state.trained, init, entries.keys() - placement.unsaved if blank else ())
    placement.views.follow(placement.gathers)
    state.rules.assign()
    if settings.built:
        slots = {name: kept.slots for name, kept in earlier.items()}
        take_rest(state, LiveSource(slots, {name: kept.record for name, kept in earlier.items()}))
    return Engine(model, Buffers(model, done.synchronised, placement), state, modes, ema)


def _notes(model: nn.Module, in_eval: list[str], synchronised: set[nn.Module], accumulate: int) -> Iterator[str]:
    if in_eval:
        names = ", ".join(in_eval[:3]) + f" and {len(in_eval) - 3} more" * (len(in_eval) > 3)
        yield f"Left in eval mode, as built: {names}. Call train() on the model to change that."
    norms = {module for module in model.modules() if isinstance(module, BatchNormBase) and module.training}
    if norms - synchronised and ranks.size() > 1:
        yield "With engine.sync_bn=False, BatchNorm sees each rank's samples alone, so their number counts."
    if norms and accumulate > 1:
        yield "BatchNorm normalises each micro-batch apart, as in any loop that accumulates gradients."


def _check_scripted(model: nn.Module, config: EngineConfig) -> None:
    for name, module in model.named_modules() if support.gathers_weights(config) else ():
        if isinstance(module, torch.jit.ScriptModule) and list(module.parameters()):
            stage = support.facts(config.backend).gathers_from - 1
            raise InputError(
                f"{name or 'The model'} is scripted, and so cannot compute with gathered weights. "
                f"Use engine.zero={stage}, or engine.compile in place of torch.jit."
            )


def _place_buffers(model: nn.Module) -> None:
    """On the device, and equal on all ranks."""
    for buffer in model.buffers():
        # An expanded tensor cannot be written to.
        expanded = buffer.layout is torch.strided and 0 in buffer.stride()
        buffer.data = (buffer.data.contiguous() if expanded else buffer.data).to(devices.current())
        ranks.broadcast(buffer)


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
