"""What stays in fp32 when the rest computes in half precision."""

import contextlib
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from zerotrain.config.schema import EngineConfig
from zerotrain.runtime import devices
from zerotrain.tensors.batches import map_tensors
from zerotrain.torch_internals import NormBase, forward_pre_hooks, parameter_table
from zerotrain.utils.patterns import outermost, select

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FP32_WEIGHTS = (NormBase, nn.LayerNorm, nn.GroupNorm, ParametrizationList)


def weight_dtype(config: EngineConfig) -> torch.dtype:
    """The type of the working weights and their gradients."""
    return DTYPES[config.precision] if config.half_weights else torch.float32


def autocast(precision: str) -> contextlib.AbstractContextManager[Any]:
    if precision == "fp32":
        return contextlib.nullcontext()
    # The cache would keep a half copy of every weight until the pass ends.
    return torch.autocast(devices.current().type, DTYPES[precision], cache_enabled=False)


def keep_fp32(model: nn.Module, config: EngineConfig) -> None:
    """Make the modules named in `engine.keep_fp32` compute in fp32, and norms use fp32 weights."""
    modules = dict(model.named_modules())
    kept = [modules[name] for name in outermost(select(modules, config.keep_fp32, "engine.keep_fp32"))]
    inside = {child for module in kept for child in module.modules()}
    for module in modules.values():
        if config.half_weights and (module in inside or isinstance(module, _FP32_WEIGHTS)):
            _use_fp32_weights(module)
        if config.half_weights:
            _use_fp32_weights_in_hooks(module)
        # Containers are never called, so each module inside must switch for itself.
        if config.precision != "fp32" and module in inside:
            module.forward = functools.partial(_without_autocast, module.forward)
        if devices.on_gpu() and module in inside:
            module.forward = devices.without_tf32()(module.forward)


def _use_fp32_weights(module: nn.Module) -> None:
    if "forward" in vars(module):
        module.forward = functools.partial(_with_fp32_weights, module, module.forward)
    else:
        # A compiler makes a graph for each partial, but one for all like modules that have this method.
        module.forward = MethodType(_own_forward_in_fp32, module)


def _use_fp32_weights_in_hooks(module: nn.Module) -> None:
    """The older kind of weight norm and spectral norm is a hook."""
    hooks = forward_pre_hooks(module)
    for key, hook in hooks.items():
        if isinstance(hook, WeightNorm | SpectralNorm):
            hooks[key] = functools.partial(_with_fp32_weights, module, hook)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _without_autocast(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # In place, because a module may answer by editing the dict that it was given.
    args, kwargs = map_tensors((args, kwargs), _widened, in_place=True)
    with torch.autocast(devices.current().type, enabled=False):
        return forward(*args, **kwargs)


def _own_forward_in_fp32(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _with_fp32_weights(self, type(self).forward, self, *args, **kwargs)


def _with_fp32_weights(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Instance attributes hide the parameters of the same name. A callable child widens its own.
    owners = [module, *(child for child in module.children() if isinstance(child, nn.ParameterList | nn.ParameterDict))]
    widened = [
        (owner, name, _widened(p)) for owner in owners for name, p in parameter_table(owner).items() if p is not None
    ]
    for owner, name, weight in widened:
        owner.__dict__[name] = weight
    try:
        return forward(*args, **kwargs)
    finally:
        for owner, name, _ in widened:
            owner.__dict__.pop(name, None)
