"""Parses YAML and JSON so that a value means what was typed, and no key hides another."""

import itertools
import json
import re
from typing import Any

import yaml

from zerotrain.config.numbers import plain_number, small_padded
from zerotrain.errors import InputError

_TAG = "tag:yaml.org,2002:"
_GUESSES = {_TAG + name for name in ("str", "int", "float", "timestamp", "value")}
_SPELT_OUT = re.compile(r"[-+]?(0x[0-9a-fA-F_]+|0b[01_]+|\.(inf|nan))", re.IGNORECASE)
_JSON_STRING = re.compile(r'"(?:\\.|[^"\\])*"')
# It is mmengine's choice, so tags such as !!python/tuple work.
_Base: Any = getattr(yaml, "CLoader", yaml.Loader)


class _Loader(_Base):
    """YAML 1.1 without its octals, base-60 numbers and dates, and with 1e-4 as a number."""

    def resolve(self, kind: type, value: str, implicit: tuple[bool, bool]) -> str:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0] or tag not in _GUESSES or _SPELT_OUT.fullmatch(value):
            return tag
        return _TAG + {int: "int", float: "float"}.get(type(plain_number(value)), "str")

    def construct_document(self, node: yaml.Node) -> Any:
        _refuse_repeats(node, "", set())
        return super().construct_document(node)

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> Any:
        _tag_small_padded(node.value)
        return super().construct_sequence(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        for item in (item for pair in node.value for item in pair):
            _tag_small_padded([item])
        return super().construct_mapping(node, deep)


def _tag_small_padded(nodes: list[yaml.Node]) -> None:
    plain = [node for node in nodes if isinstance(node, yaml.ScalarNode) and not node.style]
    for node in itertools.compress(plain, small_padded([node.value for node in plain])):
        node.tag = _TAG + "int"


def parse(text: str, suffix: str) -> Any:
    if suffix == ".json":
        return json.loads(text, object_pairs_hook=_without_repeats)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        # Its own message quotes the line, which may hold a variable's value.
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if re.search(r"^ *\t", text, re.MULTILINE) else ""
        raise InputError(f"{where}{', '.join(filter(None, [error.context, error.problem]))}.{hint}") from None


def quoted_parts(text: str, suffix: str) -> list[str]:
    """The strings that are text whatever they hold."""
    if suffix == ".json":
        return _JSON_STRING.findall(text)
    tokens = yaml.scan(text, _Loader)
    return [token.value for token in tokens if isinstance(token, yaml.ScalarToken) and not token.plain]


def given_twice(key: str, *lines: int) -> InputError:
    where = f", on lines {lines[0]} and {lines[1]}" if len(set(lines)) > 1 else f" on line {lines[0]}" if lines else ""
    return InputError(f"{key} is given twice{where}. The second would replace the first, so merge them into one.")


def _refuse_repeats(node: yaml.Node, prefix: str, visited: set[yaml.Node]) -> None:
    if node in visited:
        return
    visited.add(node)
    if isinstance(node, yaml.SequenceNode):
        for i, item in enumerate(node.value):
            _refuse_repeats(item, f"{prefix}{i}.", visited)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[tuple[str, str], int] = {}
        for key, item in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if (key.tag, key.value) in lines:
                    raise given_twice(prefix + key.value, lines[key.tag, key.value], key.start_mark.line + 1)
                lines[key.tag, key.value] = key.start_mark.line + 1
            _refuse_repeats(item, f"{prefix}{key.value}.", visited)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in pairs:
        if key in values:
            raise given_twice(key)
        values[key] = value
    return values
