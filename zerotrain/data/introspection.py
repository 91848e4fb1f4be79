"""Looks into a data set: at its attributes, at what those hold, and at the variables that its code reads."""

import collections
import functools
import itertools
import logging
import sys
import types
from collections.abc import Callable, Collection, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from zerotrain.utils.libraries import is_library

PLAIN = (str, bytes, int, float, complex, range, PurePath, np.generic, types.NoneType)
# A container with more entries than this is taken to hold samples, and is judged by its first few.
LONG = 64

_CLOSED = (*PLAIN, np.ndarray, torch.Tensor, types.ModuleType, logging.Logger)
# The trainer is no part of a data set that refers to it, and Hugging Face draws only from copies of its generators.
_CLOSED_MODULES = ("zerotrain.engine.", "zerotrain.training.", "zerotrain.runtime.", "datasets.iterable_dataset")
_FIRST_FEW = 4
_DEEPEST = 16


def entries(value: Any) -> Collection[Any]:
    """What a container holds. A subclass's own methods are not called, since they may read samples."""
    if isinstance(value, dict):
        return dict.values(value)
    if type(value) in (list, tuple, set, frozenset, collections.deque):
        return value
    if isinstance(value, list):
        return list.copy(value)
    if isinstance(value, tuple):
        return list(tuple.__iter__(value))
    return ()


def attributes(value: Any) -> list[Any]:
    """What an object, a class or a function refers to, other than its `entries`."""
    if isinstance(value, _CLOSED) or type(value) in (list, tuple, dict):
        return []
    if isinstance(value, types.FunctionType):
        return _variables(value)
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, types.GeneratorType):
        return list(value.gi_frame.f_locals.values()) if value.gi_frame else []
    if isinstance(value, type):
        return _class_attributes(value)
    if str(type(value).__module__).startswith(_CLOSED_MODULES):
        return []
    return [*_fields(value), type(value)]


def find(root: Any, is_wanted: Callable[[Any], bool], may_enter: Callable[[Any], bool] = lambda _: True) -> list[Any]:
    """The wanted objects in `root`, each once. It does not look into those."""
    found: list[Any] = []
    seen: set[int] = set()

    def visit(value: Any, depth: int) -> None:
        if isinstance(value, PLAIN) or id(value) in seen or depth > _DEEPEST:
            return
        seen.add(id(value))
        if is_wanted(value):
            found.append(value)
            return
        if not may_enter(value):
            return
        for attribute in attributes(value):
            visit(attribute, depth + 1)
        held = entries(value)
        found_before = len(found)
        for entry in list(itertools.islice(held, _FIRST_FEW)):
            visit(entry, depth + 1)
        if len(held) <= LONG or len(found) > found_before:
            for entry in list(held)[_FIRST_FEW:]:
                visit(entry, depth + 1)

    visit(root, 0)
    return found


def _fields(value: Any) -> Iterator[Any]:
    # This goes round any __getattr__, with which a wrapper or a lazy object would answer for another.
    for name in _field_names(type(value)):  # type: ignore[arg-type]
        try:
            field = object.__getattribute__(value, name)
        except AttributeError:
            continue
        if name == "__dict__":
            yield from list(field.values())
        else:
            yield field


@functools.lru_cache(maxsize=1024)
def _field_names(kind: type) -> list[str]:
    slotted = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    members = itertools.chain.from_iterable(names.items() for names in slotted)
    return ["__dict__", *(name for name, member in members if isinstance(member, types.MemberDescriptorType))]


def _class_attributes(kind: type) -> list[Any]:
    if not is_users(kind.__module__):
        return []
    own = [
        value
        for name, value in vars(kind).items()
        if name != "__init__" and (callable(value) or not name.startswith("__"))
    ]
    return [*own, *kind.__bases__]


def _variables(function: types.FunctionType) -> list[Any]:
    found = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:
            # The variable has no value yet.
            continue
    if not is_users(function.__module__):
        return found
    names = names_in(function.__code__)
    read = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [vars(value) for value in read if isinstance(value, types.ModuleType) and is_users(value.__name__)]
    of_modules = [module[name] for module in modules for name in names if name in module]
    return [*found, *read, *of_modules]


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> list[str]:
    """The global variables and the attributes that it uses."""
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *itertools.chain.from_iterable(inner)]


@functools.cache
def is_users(module: str | None) -> bool:
    """A library's globals lead to all of the process, and to nothing that belongs to the data set."""
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if file is None:
        return module not in sys.builtin_module_names and module is not None
    return not is_library(file)
