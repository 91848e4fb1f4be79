"""Notes which environment variables a config reads, and finds their values in the result."""

import ast
import contextlib
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from types import FrameType
from typing import Any

from zerotrain.config.read import formats
from zerotrain.config.references import Marked, Place, leaves, map_leaves, mark, not_set, reference_to, resolve
from zerotrain.secrets.redaction import replace_all
from zerotrain.utils.libraries import is_library
from zerotrain.utils.numbers import as_number

# mmengine's {{$NAME:default}}.
_PLACEHOLDER = re.compile(r"""\{\{['"]?\s*\$(\w+)\s*:\s*(\S*?)\s*['"]?\}\}""")
# Shorter texts lie within others by chance.
_SHORTEST_WITHIN = 4
_SHORTEST_PART = 8


def with_defaults(text: str) -> str:
    """`text` as its author wrote it, in a form that parses."""
    return _PLACEHOLDER.sub(lambda match: match[2] or "0", text)


def with_references(text: str) -> str:
    """`text` with each placeholder turned into a reference, or into its default if the variable is unset."""
    return _PLACEHOLDER.sub(lambda match: match[2] if _takes_default(match) else reference_to(match[1]), text)


class EnvironmentReads:
    """Code may do anything with a value, so what came from a variable is recognised afterwards, by its content."""

    def __init__(self) -> None:
        self._variables: dict[str, str] = {}
        self._written: set[Any] = set()

    def parse_data(self, text: str, suffix: str) -> Any:
        """YAML or JSON, with its placeholders filled in."""
        written = dict(leaves(formats.parse(with_defaults(text), suffix)))
        self._note_written(written.values())
        quoted = formats.quoted_parts(_numbered(text), suffix)
        pasted = self._paste(text, quoted, lambda name, _: reference_to(name))
        values = formats.parse(pasted, suffix)

        def filled(leaf: Any, place: Place) -> Any:
            leaf = resolve(leaf, place)
            if type(leaf) in (str, int, float) and leaf != written.get(place):
                return self._marked(leaf)
            return leaf

        return map_leaves(values, filled)

    def parse_code(self, text: str, file_name: str) -> ast.Module:
        """Python, with its placeholders filled in."""
        as_written = ast.parse(with_defaults(text), file_name)
        self._note_written(node.value for node in _constants(as_written))
        numbered = ast.parse(_numbered(text))
        quoted = [node.value for node in _constants(numbered) if isinstance(node.value, str)]
        values: dict[str, str] = {}

        def substitute(name: str, number: str) -> str:
            values[number] = resolve(reference_to(name), ("it",)).plain
            return number

        tree = ast.parse(self._paste(text, quoted, substitute), file_name)
        for node in _constants(tree):
            if isinstance(node.value, str):
                node.value = replace_all(node.value, values)
        return tree

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Note what the user's own code takes from os.environ."""
        environ: Any = type(os.environ)
        look_up = environ.__getitem__

        def noting(mapping: Any, name: Any) -> Any:
            value = look_up(mapping, name)
            if isinstance(value, str) and value.strip() and _is_users(sys._getframe(1)):
                self._variables[name] = value
            return value

        environ.__getitem__ = noting
        try:
            yield
        finally:
            environ.__getitem__ = look_up

    def secrets(self) -> dict[str, str]:
        """Each form in which a value may turn up, and its reference."""
        forms: dict[str, str] = {}
        for name, value in self._variables.items():
            forms[value.strip()] = reference_to(name, "strip")
            # A Path drops a closing slash, and it does no harm when it comes back.
            forms[value.rstrip("/")] = reference_to(name)
        return forms | {value: reference_to(name) for name, value in self._variables.items()}

    def recognise(self, leaf: Any, _: Place) -> Any:
        """`leaf`, marked if it came from a variable. What a file spells out itself did not, however alike they are."""
        spelling = str(leaf) if isinstance(leaf, PurePath) else leaf
        if isinstance(spelling, str | int | float) and spelling not in self._written:
            return self._marked(leaf)
        return leaf

    def _note_written(self, leaves: Iterable[Any]) -> None:
        self._written |= {leaf for leaf in leaves if type(leaf) in (str, int, float)}

    def _paste(self, text: str, quoted: list[str], substitute: Callable[[str, str], str]) -> str:
        """Within quotes a substitute takes the value's place, since a quote or a backslash in it would be misread."""
        numbers = _serial_numbers()
        in_quotes = " ".join(quoted)

        def fill(match: re.Match[str]) -> str:
            name = match[1]
            number = next(numbers)
            if _takes_default(match):
                return match[2]
            value = os.environ.get(name)
            if value:
                self._variables[name] = value
            if number in in_quotes:
                return substitute(name, number)
            if not value:
                raise not_set("it", name)
            return value

        return _PLACEHOLDER.sub(fill, text)

    def _marked(self, leaf: Any) -> Any:
        if type(leaf) in (int, float):
            names = [name for name, value in self._variables.items() if as_number(value) == leaf]
            if len(names) != 1:
                # Of two variables with the same number, the wrong one could change the value on a resume.
                return leaf
            return mark(leaf, reference_to(names[0], type(leaf).__name__), {})
        if isinstance(leaf, Marked) or not isinstance(leaf, str | PurePath) or leaf == "":
            return leaf
        text = str(leaf)
        found = {
            secret: reference
            for secret, reference in self.secrets().items()
            if secret == text or (len(secret) >= _SHORTEST_WITHIN and secret in text)
        }
        if found:
            return mark(leaf, replace_all(text, found), found)
        for name, value in self._variables.items():
            if len(text) >= _SHORTEST_PART and text in value:
                reference = reference_to(name, "part")
                return mark(leaf, reference, {text: reference})
        return leaf


def _takes_default(match: re.Match[str]) -> bool:
    return bool(match[2]) and match[1] not in os.environ


def _serial_numbers() -> Iterator[str]:
    """One for each placeholder, to find it by after parsing. Digits parse wherever a placeholder may stand."""
    return map(str, itertools.count(7_305_918_264_000_000))


def _numbered(text: str) -> str:
    numbers = _serial_numbers()
    return _PLACEHOLDER.sub(lambda _: next(numbers), text)


def _constants(tree: ast.AST) -> Iterator[ast.Constant]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Constant))


def _is_users(frame: FrameType) -> bool:
    """A library that the config imports reads many variables for itself."""
    while frame.f_back and (
        frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc")
        or frame.f_code.co_name == "expandvars"
    ):
        frame = frame.f_back
    return not is_library(frame.f_code.co_filename)
