"""Builds the user's model and hands it to an engine."""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from zerotrain.config.schema import EngineConfig, OptimizerConfig
from zerotrain.engines import optimizers, support
from zerotrain.engines.buffers import Buffers
from zerotrain.engines.contract import Runs, Setup
from zerotrain.engines.engine import Engine
from zerotrain.engines.gating.first_weights import FirstWeights
from zerotrain.engines.gating.gates import Gate
from zerotrain.engines.gating.gathered import GatheredPasses
from zerotrain.engines.gating.lockstep import Lockstep
from zerotrain.engines.gating.passes import WholePasses
from zerotrain.engines.gating.units import choose_units
from zerotrain.engines.state import WEIGHT, State, describe_model
from zerotrain.engines.transforms.precision import keep_fp32
from zerotrain.engines.transforms.recompute import callable_modules, recompute
from zerotrain.engines.transforms.sync_bn import synchronise_norms
from zerotrain.errors import InputError
from zerotrain.runtime import console, devices, ranks


def open_engine(
    build: Callable[[], Any], config: EngineConfig, optimizer: OptimizerConfig, blank: bool = False
) -> Engine:
    """Call `build` for the model, and wrap it. The process must have joined its job.

    With `blank`, the caller will load all of the state_dict, so the ranks send each other no first weights.
    """
    support.check(config, optimizer)
    first_weights = FirstWeights()
    in_pieces = support.gathers_weights(config) and ranks.size() > 1
    with devices.as_default(config.build_on_device), first_weights if in_pieces else contextlib.nullcontext():
        model = build()
    if not isinstance(model, nn.Module):
        raise InputError(f"model must give a torch.nn.Module, not {type(model).__name__}.")
    entries = describe_model(model.train())
    to_be_loaded = set(entries if blank else ())
    held = _place_tensors(model, config, first_weights, to_be_loaded)
    every_name = {other: name for name, entry in entries.items() for other in (name, *entry.aliases)}
    groups = optimizers.group_names(optimizer, [name for name, p in held.items() if p.requires_grad], every_name)
    if not groups:
        raise InputError("The model has no trainable parameter.")
    passes, buffers = _adapt_model(model, held, config)
    exact: dict[str, tuple[torch.Tensor, bool]] = {}

    def restore(gate: Gate, runs: Runs | None) -> None:
        for name, parameter in gate.own().items():
            first_weights.restore(parameter, name in to_be_loaded)
            if config.half_weights and name not in to_be_loaded and (runs is None or name in runs):
                start, stop = ranks.even_share(parameter.numel()) if runs is None else runs[name]
                exact[name] = parameter.detach().view(-1)[start:stop].to("cpu", copy=True), runs is not None

    notes = []
    if optimizer.amsgrad == "auto":
        usable = optimizer.type != "sgd" and support.takes_torch_optimizers(config)
        notes += [] if usable else [f"AMSGrad is off: {config.backend} cannot do it at zero={config.zero}."]
        optimizer = dataclasses.replace(optimizer, amsgrad=usable)
    setup = Setup(passes.root, config, optimizer, groups, restore, notes)
    with console.chatter():
        adapter = importlib.import_module(support.adapter_module(config.backend)).wrap(setup)
    state = State(model, entries, adapter, set(held), optimizers.moment_names(optimizer))
    _write_exact_masters(state, exact)
    return Engine(model, config, adapter, passes, buffers, state, setup.notes)


def _place_tensors(
    model: nn.Module, config: EngineConfig, first_weights: FirstWeights, to_be_loaded: set[str]
) -> dict[str, nn.Parameter]:
    """Return the parameters that the engine takes. Put everything else on the device, equal on all ranks."""
    held = {}
    for name, parameter in model.named_parameters():
        wanted = parameter.requires_grad or support.shards_frozen_weights(config)
        if wanted and parameter.is_floating_point() and parameter.numel():
            held[name] = parameter
        else:
            first_weights.restore(parameter, name in to_be_loaded)
            parameter.data = parameter.data.to(devices.current())
    for buffer in model.buffers():
        # An expanded tensor cannot be written to.
        expanded = buffer.layout is torch.strided and 0 in buffer.stride()
        buffer.data = (buffer.data.contiguous() if expanded else buffer.data).to(devices.current())
        ranks.broadcast(buffer)
    return held


def _adapt_model(model: nn.Module, held: dict[str, nn.Parameter], config: EngineConfig) -> tuple[WholePasses, Buffers]:
    """Each step wraps the `forward` that the one before left, so the gates end up outermost."""
    lockstep = Lockstep()
    buffers = Buffers(model, synchronise_norms(model, lockstep, everywhere=config.sync_bn))
    keep_fp32(model, config)
    recomputed = callable_modules(model, config.recompute, "engine.recompute")
    recompute(model, recomputed)
    units = choose_units(model, config, recomputed)
    if support.gathers_weights(config):
        return GatheredPasses(model, held, units, lockstep), buffers
    return WholePasses(held, lockstep), buffers


def _write_exact_masters(state: State, exact: dict[str, tuple[torch.Tensor, bool]]) -> None:
    """The engines make their master weights from the half ones, already rounded.

    Each entry is this rank's own piece, or else its even share, from which the pieces must first be put together.
    """
    if exact:
        shards = state.shards()
        for name in list(exact):
            (values, is_piece), shard = exact.pop(name), shards[name]
            if not is_piece:
                values = ranks.join_shares(values, torch.empty(state.entries[name].numel))[shard.start : shard.stop]
            shard.tensors[WEIGHT].copy_(values)
        state.refresh()
