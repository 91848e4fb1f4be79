"""From plain values and overrides to a checked Config, and back."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from zerotrain.config import trust, upgrade, withheld
from zerotrain.config.checking import check_section
from zerotrain.config.hints import Typed, keys_of
from zerotrain.config.read.environment import with_references
from zerotrain.config.references import Marked, Place, hide, leaves, map_leaves, resolve
from zerotrain.config.schema import EXCLUSIVE_KEYS, Config, TrainConfig, typed_keys
from zerotrain.config.schema.data import DataConfig
from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import MAX_DEPTH
from zerotrain.secrets import redaction
from zerotrain.utils.numbers import plain_number

_BRACKETS = {"[": "]", "(": ")"}
# A quote opens a string only where an item starts, so that an apostrophe is a letter.
_TOKEN = re.compile(r"""(?:^|(?<=[\[(,]))\s*(?:"[^"]*"|'[^']*')|.""", re.DOTALL)
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")


class _Origin(NamedTuple):
    """A value as it was checked, and where it came from."""

    checked: Any
    source: Marked


@dataclasses.dataclass(frozen=True)
class _ConfigWithOrigins(Config):
    """A config with secrets or values from the environment."""

    origins: dict[Place, _Origin] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def __repr__(self) -> str:
        return f"Config({to_json(self)})"

    def stored(self, leaf: Any, place: Place) -> Any:
        origin = self.origins.get(place)
        if origin is not None and leaf == origin.checked:
            return origin.source.reference
        return leaf

    def marked(self, leaf: Any, place: Place) -> Any:
        origin = self.origins.get(place)
        if origin is not None and leaf == origin.source.reference:
            return origin.source
        return leaf


def parse_overrides(options: Sequence[str]) -> dict[str, Any]:
    """Read the `key=value` words of --cfg-options."""
    overrides = {}
    for option in options:
        key, equals, text = option.partition("=")
        if not key or not equals:
            raise InputError(f"--cfg-options takes key=value words, not {option!r}.")
        try:
            value = parse_word(with_references(text))
            overrides[key] = map_leaves(value, resolve, (key,))
        except ValueError as error:
            raise InputError(f"--cfg-options {redaction.redact_command([option])[0]}: {error}.") from None
    trust.vouch_for(overrides)
    return overrides


def parse_word(text: str) -> Any:
    """The value of a --cfg-options word: mmengine's forms, but quotes, spaces and zeros in front are kept.

    Raises ValueError if a list's brackets do not balance.
    """
    # mmengine's manual puts lists in quotes, which reach us when no shell is in between.
    if _QUOTED.fullmatch(text) and _is_bracketed(text[1:-1]):
        text = text[1:-1]
    return _parse_item(text)


def _parse_item(text: str) -> Any:
    text = text.strip()
    if _QUOTED.fullmatch(text):
        return text[1:-1]
    if "," in text:
        items = _split_at_commas(text)
        if len(items) > 1:
            return _parse_items(items)
    if _is_bracketed(text):
        values = _parse_items(_split_at_commas(text[1:-1]))
        return values if text[0] == "[" else tuple(values)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?(inf|infinity|nan)", text, re.IGNORECASE):
        return float(text)
    number = plain_number(text)
    if number is not None:
        return number
    return None if text == "None" else text


def _parse_items(items: list[str]) -> list[Any]:
    has_closing_comma = not items[-1].strip()
    if has_closing_comma:
        items = items[:-1]
    return [_parse_item(item) for item in items]


def _is_bracketed(text: str) -> bool:
    return len(text) > 1 and _BRACKETS.get(text[0]) == text[-1]


def _split_at_commas(text: str) -> list[str]:
    items = [""]
    depth = 0
    for token in _TOKEN.findall(text):
        if token in _BRACKETS:
            depth += 1
        elif token in _BRACKETS.values():
            depth -= 1
        if depth > MAX_DEPTH:
            raise ValueError(f"the brackets are more than {MAX_DEPTH} levels deep, which is the limit")
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    if depth:
        raise ValueError("the brackets do not balance")
    return items


def override(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `values` with dotted keys set. A number in a key picks a list's item."""
    result = dict(values)
    given: dict[str, dict[str, Any]] = {}
    for key, value in overrides.items():
        for pair in EXCLUSIVE_KEYS:
            if key in pair and value is not None:
                for either in pair:
                    result = _with(result, either.split("."), None, either)
        path = key.split(".")
        result = _with(result, path, value, key)
        section = given.setdefault(path[0], {})
        if len(path) > 1:
            section[path[1]] = value
        else:
            # This is how a child config replaces a whole section.
            section["_delete_"] = True
    inherited = typed_keys.inherit(typed_keys.recall(values), values, given)
    return typed_keys.remember(result, inherited)


def _with(node: Any, path: list[str], value: Any, key: str) -> Any:
    if not path:
        return value
    head, *rest = path
    if isinstance(node, list | tuple) and head.isdigit() and int(head) < len(node):
        items = list(node)
        items[int(head)] = _with(items[int(head)], rest, value, key)
        return items
    if node is None or isinstance(node, Mapping):
        entries = dict(node or {})
        entries[head] = _with(entries.get(head), rest, value, key)
        return entries
    raise InputError(f"Cannot set {key}: {node!r} has no entry {head}.")


def check_config(values: Mapping[str, Any]) -> Config:
    """The values, upgraded, checked and with their references resolved. Only `to_json` tells which are not stored."""
    if not isinstance(values, Mapping):
        raise InputError(f"The config must be a dict, not {values!r}.")
    plain, marks = _resolved(upgrade.with_present_spellings(typed_keys.without_refused(values)))
    missing = withheld.masked_keys(plain)
    if missing:
        raise withheld.ask_for(missing, "use the run's original config")
    redaction.learn(withheld.secrets_of(plain))
    try:
        config = check_section(Config, plain)
    except InputError as error:
        raise InputError(_without_values(str(error), marks)) from None
    typed_keys.refuse_unused(values)
    if upgrade.is_stored_by_version_1(values):
        config = upgrade.with_former_defaults(config, {})
    return _with_origins(dataclasses.replace(config, given=_given_keys(plain)), marks)


def _resolved(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[Place, Marked]]:
    """The plain values, and the marks of those that came from the environment or are secret."""
    marks: dict[Place, Marked] = {}

    def unmark(leaf: Any, place: Place) -> Any:
        leaf = resolve(leaf, place)
        if not isinstance(leaf, Marked):
            return leaf
        marks[place] = leaf
        return leaf.plain

    return map_leaves(values, unmark), marks


def _with_origins(config: Config, marks: Mapping[Place, Marked]) -> Config:
    origins = {}
    for place, leaf in leaves(to_json(config)):
        source = withheld.origin_of(leaf, place, marks.get(place))
        if source is not None:
            origins[place] = _Origin(leaf, source)
    return _ConfigWithOrigins(**vars(config), origins=origins) if origins else config


def default_values() -> dict[str, Any]:
    """What a stored config has for the keys that nobody set."""
    return to_json(Config(model=None, data=DataConfig(train=None, batch_size=1), train=TrainConfig(steps=1)))


def to_values(config: Config) -> dict[str, Any]:
    """Like `to_json`, but with its secrets, so that `check_config` takes it again."""
    stored = to_json(config)
    return map_leaves(stored, config.marked) if isinstance(config, _ConfigWithOrigins) else stored


def variables_checksums(config: Config, salt: str) -> dict[str, str]:
    """By these, a resume tells that a setting from the environment has changed."""
    return withheld.checksums(_origins(config), salt)


def secrets_by_key(config: Config) -> dict[str, str]:
    return withheld.by_key(_origins(config))


def _origins(config: Config) -> dict[Place, Marked]:
    if not isinstance(config, _ConfigWithOrigins):
        return {}
    return {place: origin.source for place, origin in config.origins.items()}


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
    if isinstance(value, _ConfigWithOrigins):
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
