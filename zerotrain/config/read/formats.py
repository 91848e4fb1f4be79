"""Parses YAML and JSON as data, so that a value means what was typed, and no key hides another."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from zerotrain.config.read import limits
from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import MAX_DEPTH, parse_json, too_deep
from zerotrain.utils.numbers import plain_number

_TAG = "tag:yaml.org,2002:"
_GUESSES = {_TAG + name for name in ("str", "int", "float", "timestamp", "value")}
_SPELT_OUT = re.compile(r"[-+]?(0x[0-9a-fA-F_]+|0b[01_]+|\.(inf|nan))", re.IGNORECASE)
_JSON_STRING = re.compile(r'"(?:\\.|[^"\\]++)*+"?')
_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Base):
    """YAML 1.1 without its octals, base-60 numbers and dates, and with 1e-4 as a number."""

    def resolve(self, kind: type, value: str, implicit: tuple[bool, bool]) -> str:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0] or tag not in _GUESSES or _SPELT_OUT.fullmatch(value):
            return tag
        number = plain_number(value)
        if number is None:
            return _TAG + "str"
        return _TAG + ("int" if isinstance(number, int) else "float")

    def construct_document(self, node: yaml.Node) -> Any:
        _refuse_repeats(node, (), set())
        return super().construct_document(node)


# mmengine writes its tuples so, and some of its models take no list in their place.
_Loader.add_constructor(_TAG + "python/tuple", lambda loader, node: tuple(loader.construct_sequence(node)))


@dataclass
class _Extent:
    """Of a node whose aliases are written out."""

    values: int = 1
    depth: int = 0


def parse(text: str, suffix: str) -> Any:
    if suffix == ".json":
        value = parse_json(text, "it", object_pairs_hook=without_repeats)
    else:
        with _explained(text):
            _check_extent(text)
            value = yaml.load(text, _Loader)
    limits.check_values(value, len(text))
    return value


@contextlib.contextmanager
def _explained(text: str) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        # Its own message quotes the line, which may hold a variable's value.
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if re.search(r"^ *\t", text, re.MULTILINE) else ""
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        raise InputError(f"{where}{problem}.{hint}") from None


def quoted_parts(text: str, suffix: str) -> list[str]:
    """The strings that are text whatever they hold."""
    if suffix == ".json":
        return _JSON_STRING.findall(text)
    with _explained(text):
        return [event.value for event in _events(text) if isinstance(event, yaml.ScalarEvent) and event.style]


def _events(text: str) -> Iterator[yaml.Event]:
    """It stops at the deepest level allowed. libyaml slows down with each level, and its composer would crash."""
    limits.YAML_CONFIG.check(len(text), "it")
    depth = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise too_deep("it")
        yield event


def _check_extent(text: str) -> None:
    """Before anything is built, since merge keys are copied while it is."""
    anchored: dict[str | None, _Extent] = {}
    unclosed: list[tuple[str | None, _Extent]] = [(None, _Extent())]
    for event in _events(text):
        _check_tag(event)
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, _Extent(depth=1)))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, extent = unclosed.pop()
            anchored[anchor] = extent
        elif isinstance(event, yaml.ScalarEvent):
            extent = _Extent(limits.count_of(event.value))
            anchored[event.anchor] = extent
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise InputError(f"{_line(event)}: the alias *{event.anchor} stands for no value that ends before it.")
            extent = anchored[event.anchor]
        else:
            continue
        _, parent = unclosed[-1]
        parent.values += extent.values
        parent.depth = max(parent.depth, extent.depth + 1)
        limits.check_count(parent.values, len(text))
        if extent.depth > MAX_DEPTH:
            raise too_deep("it")


def _check_tag(event: Any) -> None:
    tag = getattr(event, "tag", None)
    if tag in (None, "!", _TAG + "merge"):
        return
    if tag not in _Loader.yaml_constructors:
        raise InputError(
            f"{_line(event)}: the tag {tag.replace(_TAG, '!!')} is not plain data, and a YAML config runs no code. "
            'Name a class as type: "module:Class", or write a Python config.'
        )
    # These may be in base 60, whose cost grows with the square of their length.
    if tag in (_TAG + "int", _TAG + "float") and len(getattr(event, "value", "")) > limits.MOST_DIGITS:
        raise limits.too_many_digits()


def _line(event: Any) -> str:
    return f"line {event.start_mark.line + 1}"


def given_twice(key: str, *lines: int) -> InputError:
    where = ""
    if len(set(lines)) > 1:
        where = f", on lines {lines[0]} and {lines[1]}"
    elif lines:
        where = f" on line {lines[0]}"
    return InputError(f"{key} is given twice{where}. The second would replace the first, so merge them into one.")


def _refuse_repeats(node: yaml.Node, place: tuple[Any, ...], visited: set[yaml.Node]) -> None:
    if node in visited:
        return
    visited.add(node)
    if isinstance(node, yaml.SequenceNode):
        for i, item in enumerate(node.value):
            _refuse_repeats(item, (*place, i), visited)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[tuple[str, str], int] = {}
        for key, item in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if (key.tag, key.value) in lines:
                    name = ".".join(map(str, (*place, key.value)))
                    raise given_twice(name, lines[key.tag, key.value], key.start_mark.line + 1)
                lines[key.tag, key.value] = key.start_mark.line + 1
            _refuse_repeats(item, (*place, key.value), visited)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in pairs:
        if key in values:
            raise given_twice(key)
        values[key] = value
    return values
