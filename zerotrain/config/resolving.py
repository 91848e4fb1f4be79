"""From plain values and overrides to a checked Config, and back."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from zerotrain.config.checking import check_section
from zerotrain.config.schema import RIVALS, Config
from zerotrain.errors import InputError


def parse_overrides(options: Sequence[str]) -> dict[str, Any]:
    """Read `key=value` words as mmengine's --cfg-options does."""
    from mmengine import DictAction

    overrides = {}
    for option in options:
        key, equals, text = option.partition("=")
        if not key or not equals:
            raise InputError(f"--cfg-options takes key=value words, not {option!r}.")
        try:
            overrides[key] = DictAction._parse_iterable(text)
        except AssertionError:
            raise InputError(f"--cfg-options {option}: the brackets do not balance.") from None
    return overrides


def override(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `values` with dotted keys set. A number in a key picks a list's item."""
    result = dict(values)
    for key, value in overrides.items():
        for pair in RIVALS:
            if key in pair and value is not None:
                for rival in pair:
                    result = _with(result, rival.split("."), None, rival)
        result = _with(result, key.split("."), value, key)
    return result


def _with(node: Any, path: list[str], value: Any, key: str) -> Any:
    if not path:
        return value
    head, *rest = path
    if isinstance(node, list | tuple) and head.isdigit() and int(head) < len(node):
        return [_with(item, rest, value, key) if i == int(head) else item for i, item in enumerate(node)]
    if node is None or isinstance(node, Mapping):
        return {**(node or {}), head: _with((node or {}).get(head), rest, value, key)}
    raise InputError(f"Cannot set {key}: {node!r} has no entry {head}.")


def check_config(values: Mapping[str, Any]) -> Config:
    return check_section(Config, values)


def with_engine(config: Config, **changes: Any) -> Config:
    """A copy of `config` with some engine keys changed."""
    return dataclasses.replace(config, engine=dataclasses.replace(config.engine, **changes))


def to_json(value: Any) -> Any:
    """A config, or any part of it, as JSON values. An object built in Python is recorded by its class."""
    if value is None or isinstance(value, str | int | float):
        return value
    if type(value).__module__ == Config.__module__:
        return {item.name: to_json(getattr(value, item.name)) for item in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_json(item) for item in value]
    if isinstance(value, PurePath):
        return str(value)
    if type(value).__module__ == "numpy":
        return value.tolist()
    return {"type": f"{type(value).__module__}:{type(value).__qualname__}"}
