"""Keeps the engine out of what outlives it: a copy or a pickle of a module, and the model once it is closed."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from zerotrain.engine.gating.nested import is_held
from zerotrain.engine.gating.proxy import ParameterProxy, ParameterTable
from zerotrain.engine.gating.write_tracking import unmix
from zerotrain.engine.model.shell import Shell
from zerotrain.torch_internals import PARAMETERS_KEY, parameter_table

# What the transforms and the gates put in place of a module's own.
_METHODS = ("forward", "flatten_parameters")
# `copy` and `pickle` look for these on the instance first.
_COPYING = ("__getstate__", "__deepcopy__")

Methods = dict[str, Any]


class AsBuilt:
    """The modules' own methods. Make it before the transforms, and call `note_changes` after the gates are in place."""

    def __init__(self, model: nn.Module) -> None:
        modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
        self._own = {module: _methods_of(module) for module in modules}
        # For each module that the engine has changed, what it has put there.
        self._engines: dict[nn.Module, Methods] = {}

    def note_changes(self) -> None:
        for module, own in self._own.items():
            changed = {name: method for name, method in _methods_of(module).items() if method is not own.get(name)}
            if changed:
                for name in _COPYING:
                    if hasattr(type(module), name):
                        changed[name] = functools.partial(self._call_plain, module, name)
                vars(module).update(changed)
                self._engines[module] = changed

    def restore(self) -> None:
        for module in self._engines:
            self._take_off(module)
        self._engines = {}
        for module in self._own:
            if isinstance(parameter_table(module), ParameterTable):
                vars(module)[PARAMETERS_KEY] = dict(dict.items(parameter_table(module)))
            if isinstance(module, Shell):
                module.release()

    def _take_off(self, module: nn.Module) -> Methods:
        """A method that the user has set since then stays. Return those that were taken off."""
        attributes = vars(module)
        ours = {name: method for name, method in self._engines[module].items() if attributes.get(name) is method}
        for name in ours:
            del attributes[name]
        attributes.update({name: method for name, method in self._own[module].items() if name in ours})
        return ours

    @contextlib.contextmanager
    def _plain(self, module: nn.Module) -> Iterator[None]:
        ours = self._take_off(module)
        try:
            yield
        finally:
            vars(module).update(ours)

    def _call_plain(self, module: nn.Module, name: str, *arguments: Any) -> Any:
        with self._plain(module):
            result = getattr(module, name)(*arguments)
            # A class may give its very `__dict__` as its state.
            return copy.copy(result) if result is vars(module) else result


def _methods_of(module: nn.Module) -> Methods:
    return {name: vars(module)[name] for name in (*_METHODS, *_COPYING) if name in vars(module)}


def take_back(model: nn.Module) -> None:
    """Give zeros to the parameters whose weights have gone with a closed engine, for the caller to load."""
    if is_held(model):
        return
    for parameter in model.parameters():
        if isinstance(parameter, ParameterProxy):
            unmix(parameter)
            parameter.data = torch.zeros(parameter.shape, dtype=parameter.dtype)
