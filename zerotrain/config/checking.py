"""Checks plain values against type annotations, with errors that name the key."""

import dataclasses
import re
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from zerotrain.config.hints import AtLeast, Below, ClassName, Over, Spec, Specs, Typed, keys_of
from zerotrain.errors import InputError
from zerotrain.utils.numbers import as_number, as_seconds
from zerotrain.utils.spelling import suggestion

T = TypeVar("T")


class _Rule(NamedTuple):
    words: str
    holds: typing.Callable[[float, float], bool]


_RULES = {
    AtLeast: _Rule("at least", lambda value, bound: value >= bound),
    Over: _Rule("above", lambda value, bound: value > bound),
    Below: _Rule("below", lambda value, bound: value < bound),
}
_NOUNS = {int: "a whole number", float: "a number", str: "text", bool: "True or False", type(None): "None"}
_LISTS = (list, Sequence, Collection)
_UNIONS = (typing.Union, types.UnionType)


class _WrongTypeError(InputError):
    """The value is of another kind altogether, so a union may try its next member."""


def check_section(cls: type[T], values: Any, key: str = "") -> T:
    """Build the dataclass `cls` from a dict. `key` is its place in the config."""
    if not isinstance(values, Mapping):
        if issubclass(cls, Typed) and (section := cls.of_object(values)):
            return section
        raise _WrongTypeError(f"{key or 'The config'} must be a dict, not {values!r}.")
    prefix = f"{key}." if key else ""
    hints = typing.get_type_hints(cls, include_extras=True)
    known = [item.name for item in keys_of(cls)]
    checked = dict[str, Any]()
    if issubclass(cls, Typed) and ":" in str(values.get("type")):
        checked["arguments"] = {name: value for name, value in values.items() if name not in cls.COMMON}
        values = {name: value for name, value in values.items() if name in cls.COMMON}
    for name in values:
        if name not in known:
            raise InputError(f"Unknown key {prefix}{name}. {suggestion(str(name), known)}")
    checked |= {name: check_value(hints[name], value, prefix + name) for name, value in values.items()}
    for item in keys_of(cls):
        if item.name not in checked and item.default is item.default_factory is dataclasses.MISSING:
            if not dataclasses.is_dataclass(hints[item.name]):
                raise InputError(f"The config needs {prefix}{item.name}.")
            checked[item.name] = check_value(hints[item.name], {}, prefix + item.name)
    return cls(**checked)


def check_value(hint: Any, value: Any, key: str) -> Any:
    """`value` as the type `hint` asks. Types that a config cannot spell pass unchecked."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if hint in (Spec, Specs):
        return _check_specs(value, key) if hint == Specs and are_named(value) else _check_spec(value, key)
    if origin is Annotated and hint != ClassName:
        return _check_limits(check_value(arguments[0], value, key), arguments[1:], key)
    if origin in _UNIONS:
        return _check_union(hint, value, key)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return check_section(hint, value, key)
    if hint == ClassName:
        if isinstance(value, str) and ":" in value:
            return value
    elif origin is Literal:
        if any(value == choice and type(value) is type(choice) for choice in arguments):
            return value
    elif origin in _LISTS or (origin is tuple and arguments[-1] is ...):
        if isinstance(value, list | tuple | range):
            return [check_value(arguments[0], item, f"{key}[{i}]") for i, item in enumerate(value)]
    elif origin is tuple:
        if isinstance(value, list | tuple) and len(value) == len(arguments):
            return tuple(check_value(arguments[i], item, f"{key}[{i}]") for i, item in enumerate(value))
    elif origin in (dict, Mapping):
        if isinstance(value, Mapping):
            return {
                check_value(arguments[0], name, f"A key of {key}"): check_value(arguments[1], item, f"{key}.{name}")
                for name, item in value.items()
            }
    elif hint not in _NOUNS or type(value) is hint or (hint is float and type(value) is int):
        return value
    elif hint in (int, float) and isinstance(value, str):
        number = as_seconds(value) if key.endswith(("timeout", "seconds")) else as_number(value)
        if number is not None:
            return check_value(hint, number, key)
    elif hint is float and isinstance(value, float):
        return float(value)
    elif hint is int and isinstance(value, float) and value.is_integer():
        return int(value)
    raise _WrongTypeError(f"{key} must be {_describe(hint)}, not {value!r}.")


def are_named(specs: Any) -> bool:
    """Whether these are several specs by name, and not one."""
    is_plain = type(specs) is dict and bool(specs) and "type" not in specs
    return is_plain and not any(isinstance(value, str | int | float) for value in specs.values())


def _check_specs(specs: dict[Any, Any], key: str) -> dict[str, Any] | None:
    """None is how a child config takes one out."""
    for name in specs:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w .-]*", name) or name == "ema":
            raise InputError(f'{key}: {name!r} cannot name scores and a folder. Use letters and digits, and not "ema".')
    return {name: _check_spec(spec, f"{key}.{name}") for name, spec in specs.items() if spec is not None} or None


def _check_spec(value: Any, key: str) -> Any:
    if value is None or isinstance(value, str | int | float):
        raise _WrongTypeError(f"{key} must be {_describe(Spec)}, not {value!r}.")
    if isinstance(value, dict) and not isinstance(value.get("type"), str):
        raise InputError(f'{key}.type must be a built-in name or "module:callable", not {value.get("type")!r}.')
    return value


def _check_limits(value: Any, limits: tuple[Any, ...], key: str) -> Any:
    for limit in limits:
        rule = _RULES.get(type(limit))
        if rule and not rule.holds(value, limit.bound):
            raise InputError(f"{key} must be {rule.words} {limit.bound}, not {value!r}.")
    return value


def _check_union(hint: Any, value: Any, key: str) -> Any:
    members = [member for member in typing.get_args(hint) if member is not type(None)]
    if value is None and len(members) < len(typing.get_args(hint)):
        return None
    if len(members) == 1:
        return check_value(members[0], value, key)
    if str in members and type(value) is str:
        return value
    for member in members:
        try:
            return check_value(member, value, key)
        except _WrongTypeError:
            continue
    raise _WrongTypeError(f"{key} must be {_describe(hint)}, not {value!r}.")


def _describe(hint: Any) -> str:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if hint == Spec:
        return 'a dict such as dict(type="module:callable")'
    if hint == ClassName:
        return '"module:Class"'
    if origin is Annotated:
        return _describe(arguments[0])
    if origin is Literal:
        return " or ".join(repr(choice) for choice in arguments)
    if origin in _UNIONS:
        return " or ".join(_describe(member) for member in arguments)
    if origin is tuple and arguments[-1] is not ...:
        return f"a list of {len(arguments)} values"
    return "a list" if origin in (*_LISTS, tuple) else _NOUNS.get(hint, "a dict")
