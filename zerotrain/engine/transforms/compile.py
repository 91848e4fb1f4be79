"""Compiles modules inside the gates, whether the config or the user's own code asks for it."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from zerotrain.engine.gating.proxy import Parameters
from zerotrain.engine.weighting.labels import with_counted_labels
from zerotrain.utils.patterns import ancestors, outermost

# What `torch.compile` returns when it is given only settings.
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

_HOOK_TABLES = [key for key in vars(nn.Module()) if key.startswith(("_forward_", "_backward_"))]
# torch compiles one function this many times, and then runs it as it is. Here unlike blocks may share one.
_VERSIONS_OF_EACH = 8


def take_compilers(model: nn.Module) -> tuple[nn.Module, dict[str, Compiler]]:
    """The model without what the user has compiled, which would trace the gates, and the compilers by module."""
    found: dict[nn.Module, Compiler] = {}

    def bare(module: Any) -> nn.Module:
        while "_orig_mod" in module._modules and "dynamo_ctx" in vars(module):
            wrapper = module
            module = module._orig_mod
            found[module] = wrapper.dynamo_ctx
            for key in _HOOK_TABLES:
                vars(module)[key].update(vars(wrapper)[key])
        if compiler := _compiler_of(module._compiled_call_impl):
            found[module] = compiler
            module._compiled_call_impl = None
        forward = vars(module).get("forward") or inspect.getattr_static(type(module), "forward")
        if compiler := _compiler_of(forward):
            original = forward._torchdynamo_orig_callable
            found[module] = compiler
            module.forward = original if "forward" in vars(module) else original.__get__(module)
        for key, child in list(module._modules.items()):
            if child is not None and (inner := bare(child)) is not child:
                module._modules[key] = inner
        return module

    model = bare(model)
    return model, {name: found[module] for name, module in model.named_modules() if module in found}


def _compiler_of(function: Any) -> Compiler | None:
    if not inspect.isfunction(function) or not hasattr(function, "_torchdynamo_orig_callable"):
        return None
    # torch keeps the settings nowhere else.
    context = inspect.getclosurevars(function).nonlocals.get("self")
    return context if type(context).__name__ == "OptimizeContext" else None


def compile_modules(
    model: nn.Module, compilers: Mapping[str, Compiler], boundaries: Sequence[str], counts_labels: bool
) -> None:
    """No graph can span a gate or a recomputed module. So a module's inner `boundaries` are compiled in its place.

    With `counts_labels`, a cross-entropy keeps its count in sight, unless the user has forbidden a break in the graph.
    """
    chosen: dict[str, Compiler] = {}
    for name in outermost(list(compilers)) if "" not in compilers else [""]:
        inside = [other for other in boundaries if not name or name in ancestors(other)]
        leaves = [other for other in inside if not any(other in ancestors(deeper) for deeper in inside)]
        chosen |= dict.fromkeys(leaves or [name], compilers[name])
    for name, compiler in chosen.items():
        module = model.get_submodule(name)
        limit = _VERSIONS_OF_EACH * len(chosen)
        forward = compiler(module.forward)
        if counts_labels and not allows_no_break(compiler) and _may_hold_the_loss(name, module):
            forward = functools.partial(with_counted_labels, forward)
        module.forward = functools.partial(_compiled, list(module.modules()), forward, limit)


def allows_no_break(compiler: Compiler) -> bool:
    return bool(getattr(compiler, "fullgraph", False))


def _may_hold_the_loss(name: str, module: nn.Module) -> bool:
    """The whole model may, and so may a library's model that is given labels. Its blocks do not."""
    arguments = inspect.signature(type(module).forward).parameters
    return not name or any(argument.startswith(("label", "target")) for argument in arguments)


def _compiled(modules: list[nn.Module], forward: Callable[..., Any], limit: int, /, *args: Any, **kwargs: Any) -> Any:
    """The compiler sees plain tables of weights, and so like blocks share one graph."""
    tables = [(vars(module), module._parameters) for module in modules if isinstance(module._parameters, Parameters)]
    for attributes, table in tables:
        attributes["_parameters"] = dict(table.items())
    config = torch._dynamo.config
    usual = config.cache_size_limit
    config.cache_size_limit = max(limit, config.cache_size_limit)
    try:
        return forward(*args, **kwargs)
    finally:
        config.cache_size_limit = usual
        for attributes, table in tables:
            attributes["_parameters"] = table
