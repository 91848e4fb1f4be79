"""pydantic's validators for the annotations of the schema, and of what a config builds.

Neither of pydantic's own modes reads a config rightly. The lax one takes True for 1 and "no" for False. The strict
one refuses "1e-3", and both turn 1 into 1.0. So each annotation is rewritten to say what it takes.
"""

import dataclasses
import functools
import re
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import PurePath
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter, ValidationError
from pydantic_core import PydanticCustomError
from typing_extensions import TypedDict  # pydantic takes that of `typing` only from Python 3.12 on.

from zerotrain.config.hints import Bounds, ClassName, PathText, Spec, Specs, Typed, are_named, keys_of
from zerotrain.utils.numbers import as_number, as_seconds

_NOUNS = {int: "a whole number", float: "a number", str: "text", bool: "True or False", types.NoneType: "None"}
_LISTS = (list, Sequence, Collection)
_UNIONS = (typing.Union, types.UnionType)
_IN_SECONDS = ("timeout", "seconds")


def validator(hint: Any, key: str = "") -> TypeAdapter[Any]:
    """`key` is the value's name, which tells whether it may be a time such as 30:00."""
    return TypeAdapter(_rewritten(hint, key))


def _rewritten(hint: Any, key: str = "") -> Any:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if hint == Spec:
        return Annotated[Any, PlainValidator(_spec)]
    if hint == Specs:
        return Annotated[Any, PlainValidator(_specs)]
    if hint == ClassName:
        return _only_if(hint, lambda value: isinstance(value, str) and ":" in value)
    if hint == PathText:
        return Annotated[
            _rewritten(str), BeforeValidator(lambda value: str(value) if isinstance(value, PurePath) else value)
        ]
    if hint in (int, float):
        return _rewritten_number(hint, Bounds(), key)
    if origin is None and hint in _NOUNS:
        return _only_if(hint, lambda value: type(value) is hint)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return Annotated[Any, PlainValidator(lambda value: _section(hint, value))]
    if origin is Annotated and isinstance(arguments[1], Bounds):
        return _rewritten_number(arguments[0], arguments[1], key)
    if origin is Annotated:
        return _rewritten(arguments[0], key)
    if origin is Literal:
        return _only_if(hint, lambda value: any(type(value) is type(one) and value == one for one in arguments))
    if origin in _UNIONS:
        return _rewritten_union(hint, key)
    if arguments:
        return _rewritten_container(hint)
    return Any


def _only_if(hint: Any, fits: Callable[[Any], bool], then: Any = Any) -> Any:
    """An annotation that refuses a value unless it `fits`, and leaves the rest of the check to `then`."""

    def check(value: Any) -> Any:
        if not fits(value):
            raise _wrong_type(hint, value)
        return value

    return Annotated[then, BeforeValidator(check)]


def _rewritten_container(hint: Any) -> Any:
    origin: Any = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in _LISTS or (origin is tuple and arguments[-1] is ...):
        items = types.GenericAlias(list, _rewritten(arguments[0]))
        return _only_if(hint, lambda value: isinstance(value, list | tuple | range), items)
    if origin is tuple:
        items = types.GenericAlias(tuple, tuple(map(_rewritten, arguments)))
        return _only_if(hint, lambda value: isinstance(value, list | tuple) and len(value) == len(arguments), items)
    if origin in (dict, Mapping):
        items = types.GenericAlias(dict, tuple(map(_rewritten, arguments)))
        return _only_if(hint, lambda value: isinstance(value, Mapping), items)
    return Any


def _rewritten_number(kind: type, bounds: Bounds, key: str) -> Any:
    read = as_seconds if key.endswith(_IN_SECONDS) else as_number

    def convert(value: Any) -> int | float:
        number: Any = read(value) if isinstance(value, str) else value
        if type(number) in (int, kind):
            return number
        if isinstance(number, float) and (kind is float or number.is_integer()):
            return kind(number)
        raise _wrong_type(kind, value if number is None else number)

    return Annotated[Any, Field(gt=bounds.above, ge=bounds.at_least, lt=bounds.below), BeforeValidator(convert)]


def _rewritten_union(hint: Any, key: str) -> Any:
    """pydantic's own would report an error for each member. Here the first member of the value's type decides."""
    members = [member for member in typing.get_args(hint) if member is not types.NoneType]
    takes_none = types.NoneType in typing.get_args(hint)
    if len(members) == 1:
        return _rewritten(members[0], key) | None
    validators = [validator(member, key) for member in members]

    def check(value: Any) -> Any:
        if (takes_none and value is None) or (str in members and type(value) is str):
            return value
        for member in validators:
            try:
                return member.validate_python(value)
            except ValidationError as error:
                if error.errors()[0]["type"] != "wrong_type":
                    raise
        raise _wrong_type(hint, value)

    return Annotated[Any, PlainValidator(check)]


def _section(cls: Any, values: Any) -> Any:
    """The dataclass `cls`, built from a dict."""
    is_typed = issubclass(cls, Typed)
    if not isinstance(values, Mapping):
        section = cls.of_object(values) if is_typed else None
        if section is None:
            raise _wrong_type(cls, values)
        return section
    unchecked = {}
    if is_typed and ":" in str(values.get("type")):
        unchecked["arguments"] = {name: value for name, value in values.items() if name not in cls.COMMON}
        values = {name: value for name, value in values.items() if name in cls.COMMON}
    known = [item.name for item in keys_of(cls)]
    for name in values:
        if name not in known:
            raise PydanticCustomError("unknown_key", "It has an unknown key", {"name": str(name), "known": known})
    return cls(**unchecked, **_keys_validator(cls).validate_python(values))


@functools.cache
def _keys_validator(cls: type) -> TypeAdapter[Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    keys: dict[str, Any] = {}
    for item in keys_of(cls):
        rewritten = _rewritten(hints[item.name], item.name)
        if item.default is not dataclasses.MISSING or item.default_factory is not dataclasses.MISSING:
            keys[item.name] = NotRequired[rewritten]
        elif dataclasses.is_dataclass(hints[item.name]):
            # A missing section counts as empty, so that the error names a key that it needs.
            keys[item.name] = NotRequired[Annotated[rewritten, Field(default={}, validate_default=True)]]
        else:
            keys[item.name] = rewritten
    return TypeAdapter(TypedDict(cls.__name__, keys))  # type: ignore[operator]


def _spec(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        raise _wrong_type(Spec, value)
    if isinstance(value, dict) and not isinstance(value.get("type"), str):
        raise PydanticCustomError("spec_without_type", "It has no type")
    return value


def _specs(value: Any) -> Any:
    if not are_named(value):
        return _spec(value)
    for name in value:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w .-]*", name) or name == "ema":
            message = '{name} cannot name scores and a folder. Use letters and digits, and not "ema".'
            raise PydanticCustomError("wrong_name", message, {"name": repr(name)})
    # None is how a child config takes one out.
    specs = {name: spec for name, spec in value.items() if spec is not None}
    return validator(dict[str, Spec]).validate_python(specs) or None


def _wrong_type(hint: Any, value: Any) -> PydanticCustomError:
    details = {"expected": _in_words(hint), "found": repr(value)}
    return PydanticCustomError("wrong_type", "It must be {expected}", details)


def _in_words(hint: Any) -> str:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if hint == Spec:
        return 'a dict such as dict(type="module:callable")'
    if hint == ClassName:
        return '"module:Class"'
    if origin is Annotated:
        return _in_words(arguments[0])
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin in _UNIONS:
        return " or ".join(map(_in_words, arguments))
    if origin is tuple and arguments[-1] is not ...:
        return f"a list of {len(arguments)} values"
    if origin in (*_LISTS, tuple):
        return "a list"
    return _NOUNS.get(hint, "a dict")
