"""Checks plain values against type annotations, with errors that name the key."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from zerotrain.errors import InputError
from zerotrain.utils.spelling import suggestion

T = TypeVar("T")


def check_section(cls: type[T], values: Any, key: str = "") -> T:
    """Build the dataclass `cls` from a dict. `key` is its place in the config."""
    return check_value(cls, values, key)


def check_value(hint: Any, value: Any, key: str) -> Any:
    """`value` as the type `hint` asks. Types that a config cannot spell pass unchecked."""
    # pydantic is slow to import, and --help does not need it.
    from pydantic import ValidationError

    from zerotrain.config.validators import validator

    try:
        return validator(hint, key).validate_python(value)
    except ValidationError as error:
        fault = error.errors()[0]
    # Raised out here, it does not carry pydantic's error along, which quotes whole sections with their secrets.
    raise InputError(_message(fault, _full_key(key, fault["loc"])))


def _full_key(key: str, location: Sequence[int | str]) -> str:
    """Such as "optimizer.groups[0].match"."""
    if location and location[-1] == "[key]":
        return f"A key of {_full_key(key, location[:-2])}"
    for step in location:
        key = f"{key}[{step}]" if isinstance(step, int) else _joined(key, step)
    return key


def _joined(section: str, name: str) -> str:
    return f"{section}.{name}" if section else name


def _message(fault: Mapping[str, Any], key: str) -> str:
    """One of pydantic's errors in our words."""
    value = fault["input"]
    details = fault.get("ctx", {})
    match fault["type"]:
        case "missing":
            return f"The config needs {key}."
        case "unknown_key":
            return f"Unknown key {_joined(key, details['name'])}. {suggestion(details['name'], details['known'])}"
        case "wrong_type":
            return f"{key or 'The config'} must be {details['expected']}, not {details['found']}."
        case "greater_than_equal":
            return f"{key} must be at least {details['ge']}, not {value!r}."
        case "greater_than":
            return f"{key} must be above {details['gt']}, not {value!r}."
        case "less_than":
            return f"{key} must be below {details['lt']}, not {value!r}."
        case "spec_without_type":
            return f'{key}.type must be a built-in name or "module:callable", not {value.get("type")!r}.'
    return f"{key}: {fault['msg']}"
