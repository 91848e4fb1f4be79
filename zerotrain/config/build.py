"""Turns a `type` and its arguments into an object."""

import functools
import importlib
import inspect
import operator
import sys
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from zerotrain.config import trust, upgrade
from zerotrain.config.builtins import BUILTINS
from zerotrain.config.checking import check_value
from zerotrain.config.references import hide
from zerotrain.errors import InputError
from zerotrain.utils.spelling import suggestion

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def add_import_paths(folders: Iterable[str]) -> None:
    """Let `module:callable` find modules in the working folder and in `folders`."""
    for folder in (str(Path.cwd()), *folders):
        if folder not in sys.path:
            sys.path.append(folder)


def locate(name: str, key: str) -> Callable[..., Any]:
    """The callable that a `type` names."""
    module_name, colon, attribute = BUILTINS.get(name, name).partition(":")
    if not colon or not module_name or module_name.startswith("."):
        raise InputError(f'{key}.type="{name}" is not a built-in, nor "module:callable". {suggestion(name, BUILTINS)}')
    named = f'{key}.type="{name}"'
    if upgrade.present_name(name) != name:
        raise InputError(f'{named} has moved. Write "{upgrade.present_name(name)}".')
    if not trust.is_vouched(name):
        trust.check_module(module_name, named)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{named}: {error}. Modules are looked up among the installed packages, "
            "in the working folder and beside the config."
        ) from None
    try:
        found = functools.reduce(getattr, attribute.split("."), typing.cast(Any, module))
    except AttributeError:
        public = [item for item in vars(module) if not item.startswith("_")]
        raise InputError(f"{named}: there is no {attribute}. {suggestion(attribute, public)}") from None
    if not trust.is_vouched(name):
        holder = None if "." in attribute else module_name
        trust.check_callable(found, named, holder)
    return found


def build(spec: Any, key: str) -> Any:
    """The object that `spec` describes. `key` is its place in the config."""
    if not isinstance(spec, dict):
        return spec
    factory, arguments = check_spec(spec, key)
    try:
        return factory(**arguments)
    except FileNotFoundError as error:
        raise InputError(hide(f"{key}: {error}")) from None


def check_spec(spec: dict[str, Any], key: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    """What to call, and its arguments, checked against its signature."""
    factory = locate(spec["type"], key)
    arguments = {name: value for name, value in spec.items() if name != "type"}
    # Users' own annotations are often loose, so only built-ins are held to theirs.
    is_built_in = spec["type"] in BUILTINS
    try:
        parameters = inspect.signature(factory, eval_str=is_built_in).parameters
    except ValueError:
        return factory, arguments
    named = {name: each for name, each in parameters.items() if each.kind not in _VARIADIC}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name, value in arguments.items():
        if name not in named and not takes_any:
            raise InputError(f"Unknown key {key}.{name}. {suggestion(name, named)}")
        if is_built_in and name in named and not isinstance(value, Path):
            checked = check_value(named[name].annotation, value, f"{key}.{name}")
            arguments[name] = checked if isinstance(checked, int) else _with_numbers(value, checked)
        elif name in named:
            arguments[name] = _numbers_if_asked(named[name].annotation, value, factory)
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise InputError(f"The config needs {key}.{name}.")
    return factory, arguments


def _numbers_if_asked(annotation: Any, value: Any, factory: Callable[..., Any]) -> Any:
    """Text such as "1e-3" or "007" as a number, where a user's annotation asks for one."""
    if not isinstance(value, str | list | tuple):
        return value
    try:
        if isinstance(annotation, str):
            annotation = eval(annotation, vars(sys.modules[factory.__module__]))
        return _with_numbers(value, check_value(annotation, value, ""))
    except Exception:
        # The annotation is loose or cannot be evaluated, so the value goes in as it was given.
        return value


def _with_numbers(value: Any, checked: Any) -> Any:
    """`value`, with the numbers that the check read from its text."""
    if type(value) in (list, tuple) and isinstance(checked, list | tuple):
        items = list(map(_with_numbers, value, checked))
        is_unchanged = all(map(operator.is_, items, value))
        return value if is_unchanged else type(value)(items)
    if isinstance(value, dict) and isinstance(checked, dict) and value != checked:
        items = list(map(_with_numbers, value.values(), checked.values()))
        return dict(zip(checked, items, strict=True))
    return checked if isinstance(value, str) else value
