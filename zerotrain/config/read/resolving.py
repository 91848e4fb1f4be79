"""From plain values and overrides to a checked Config, and back."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from zerotrain.config import trust, upgrade, withheld
from zerotrain.config.checking import check_section
from zerotrain.config.hints import Typed, keys_of
from zerotrain.config.read.environment import with_references
from zerotrain.config.read.words import parse_word
from zerotrain.config.references import Marked, Place, hide, leaves, map_leaves, resolve
from zerotrain.config.schema import RIVALS, Config, typed_keys
from zerotrain.errors import InputError
from zerotrain.secrets import redaction


@dataclasses.dataclass(frozen=True)
class _ReferringConfig(Config):
    """A config with secrets or values from the environment. For each, it has the value as checked and its origin."""

    origins: dict[Place, tuple[Any, Marked]] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def __repr__(self) -> str:
        return f"Config({to_json(self)})"

    def stored(self, leaf: Any, place: Place) -> Any:
        value, origin = self.origins.get(place, (None, None))
        return origin.reference if origin is not None and leaf == value else leaf

    def marked(self, leaf: Any, place: Place) -> Any:
        _, origin = self.origins.get(place, (None, None))
        return origin if origin is not None and leaf == origin.reference else leaf


def parse_overrides(options: Sequence[str]) -> dict[str, Any]:
    """Read the `key=value` words of --cfg-options."""
    overrides = {}
    for option in options:
        key, equals, text = option.partition("=")
        if not key or not equals:
            raise InputError(f"--cfg-options takes key=value words, not {option!r}.")
        try:
            overrides[key] = map_leaves(parse_word(with_references(text)), resolve, (key,))
        except ValueError as error:
            raise InputError(f"--cfg-options {redaction.redact_command([option])[0]}: {error}.") from None
    trust.vouch_for(overrides)
    return overrides


def override(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `values` with dotted keys set. A number in a key picks a list's item."""
    result = dict(values)
    given: dict[str, dict[str, Any]] = {}
    for key, value in overrides.items():
        for pair in RIVALS:
            if key in pair and value is not None:
                for rival in pair:
                    result = _with(result, rival.split("."), None, rival)
        section, *rest = path = key.split(".")
        result = _with(result, path, value, key)
        given.setdefault(section, {})[rest[0] if rest else "_delete_"] = value if rest else True
    return typed_keys.remember(result, typed_keys.inherit(typed_keys.recall(values), values, given))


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
    """The values, checked and with their references resolved. Only `to_json` tells which must not be stored."""
    marks: dict[Place, Marked] = {}

    def unmark(leaf: Any, place: Place) -> Any:
        if not isinstance(leaf := resolve(leaf, place), Marked):
            return leaf
        marks[place] = leaf
        return leaf.plain

    if not isinstance(values, Mapping):
        raise InputError(f"The config must be a dict, not {values!r}.")
    plain = map_leaves(typed_keys.without_refused(values), unmark)
    if missing := withheld.masked_keys(plain):
        raise withheld.ask_for(missing, "use the run's original config")
    redaction.learn(withheld.secrets_of(plain))
    try:
        config = dataclasses.replace(check_section(Config, plain), given=_given_keys(plain))
    except InputError as error:
        raise InputError(_without_values(str(error), marks)) from None
    typed_keys.refuse_unused(values)
    if upgrade.is_stored_by_version_1(values):
        config = upgrade.with_former_defaults(config, {})
    origins = {}
    for place, leaf in leaves(to_json(config)):
        if (origin := withheld.origin_of(leaf, place, marks.get(place))) is not None:
            origins[place] = (leaf, origin)
    return _ReferringConfig(**vars(config), origins=origins) if origins else config


def to_values(config: Config) -> dict[str, Any]:
    """Like `to_json`, but with its secrets, so that `check_config` takes it again."""
    stored = to_json(config)
    return map_leaves(stored, config.marked) if isinstance(config, _ReferringConfig) else stored


def variables_checksums(config: Config, salt: str) -> dict[str, str]:
    """By these, a resume tells that a setting from the environment has changed."""
    return withheld.checksums(_origins(config), salt)


def secrets_by_key(config: Config) -> dict[str, str]:
    return withheld.by_key(_origins(config))


def _origins(config: Config) -> dict[Place, Marked]:
    origins = config.origins if isinstance(config, _ReferringConfig) else {}
    return {place: origin for place, (_, origin) in origins.items()}


def _given_keys(values: Mapping[str, Any]) -> frozenset[str]:
    sections = {name: section for name, section in values.items() if isinstance(section, Mapping)}
    return frozenset(values) | {f"{name}.{key}" for name, section in sections.items() for key in section}


def _without_values(message: str, marks: Mapping[Place, Marked]) -> str:
    """Knowing the key, this hides even a number, or text too short for `hide`."""
    for place, origin in marks.items():
        if message.startswith(".".join(place) + " "):
            message = message.replace(f"not {origin.plain!r}.", f"not {origin.reference}.")
    return hide(message)


def with_engine(config: Config, **changes: Any) -> Config:
    """A copy of `config` with some engine keys changed."""
    return dataclasses.replace(config, engine=dataclasses.replace(config.engine, **changes))


def to_json(value: Any) -> Any:
    """A config, or any part of it, as JSON values. An object built in Python is recorded by its class.

    In a whole config, a value from the environment is recorded by its reference, and a secret by a mask.
    """
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, _ReferringConfig):
        sections = {item.name: to_json(getattr(value, item.name)) for item in keys_of(Config)}
        return map_leaves(sections, value.stored)
    if isinstance(value, Typed) and value.names_a_class:
        return to_json({name: getattr(value, name) for name in value.COMMON} | value.arguments)
    if type(value).__module__.startswith("zerotrain.config."):
        return {item.name: to_json(getattr(value, item.name)) for item in keys_of(value)}
    if isinstance(value, dict):
        return {redaction.mask_by_form(str(key)): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_json(item) for item in value]
    if isinstance(value, PurePath):
        return str(value)
    if type(value).__module__ == "numpy":
        return value.tolist()
    return {"type": f"{type(value).__module__}:{type(value).__qualname__}"}
