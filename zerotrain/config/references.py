"""Values that came from environment variables, and the references that stand for them in files and messages."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from zerotrain.errors import InputError
from zerotrain.secrets import redaction
from zerotrain.utils.numbers import as_number

# The keys that lead to a value, from the top of the config.
Place = tuple[str, ...]

_REFERENCE = re.compile(r"\{\{\$(\w+)(?::|\|(int|float|strip|part))\}\}")
# Variables' values -> their references. A message may come from anywhere in the process, so this is the process's.
_hidden: dict[str, str] = {}


class Marked:
    """A value on its way from a file to `check_config`. It passes for text or a number, and knows how it is stored."""

    plain: Any
    reference: str
    secrets: dict[str, str]

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Unpickling calls this too, which is how a rank that was not forked learns what to hide.
        vars(self).update(state)
        for text, replacement in self.secrets.items():
            if replacement == redaction.MASK:
                redaction.learn([text])
            else:
                _hidden[text] = replacement


class _Text(Marked, str):
    def __repr__(self) -> str:
        return repr(self.reference)


class _Int(Marked, int): ...


class _Float(Marked, float): ...


def mark(plain: Any, reference: str, secrets: Mapping[str, str]) -> Any:
    """`plain` is text, a path or a number. `secrets` maps the texts in it that are not stored to their replacements."""
    marked: Marked
    if isinstance(plain, int):
        marked = _Int(plain)
    elif isinstance(plain, float):
        marked = _Float(plain)
    else:
        marked = _Text(plain)
    marked.__setstate__({"plain": plain, "reference": reference, "secrets": dict(secrets)})
    return marked


def reference_to(name: str, reading: str = "") -> str:
    """Such as {{$NAME:}} or {{$NAME|int}}."""
    ending = f"|{reading}" if reading else ":"
    return "{{$" + name + ending + "}}"


def has_reference(text: str) -> bool:
    return bool(_REFERENCE.search(text))


def hide(text: str, also: Mapping[str, str] | None = None, is_code: bool = True) -> str:
    """`text` without secrets, and with a reference in place of each variable's value that a config here holds."""
    return redaction.redact(text, {**(also or {}), **_hidden}, is_code=is_code)


def map_leaves(value: Any, change: Callable[[Any, Place], Any], place: Place = ()) -> Any:
    """`value` with `change` applied inside its dicts and lists. One in which nothing changes is not copied."""
    if not isinstance(value, dict) and type(value) not in (list, tuple):
        return change(value, place)
    before = dict(value.items() if isinstance(value, dict) else enumerate(value))
    after = {key: map_leaves(item, change, (*place, str(key))) for key, item in before.items()}
    if all(after[key] is item for key, item in before.items()):
        return value
    return after if isinstance(value, dict) else type(value)(after.values())


def leaves(value: Any) -> list[tuple[Place, Any]]:
    found = []

    def note(leaf: Any, place: Place) -> Any:
        found.append((place, leaf))
        return leaf

    map_leaves(value, note)
    return found


def resolve(leaf: Any, place: Place) -> Any:
    """`leaf` with the variables' present values in place of its references."""
    if type(leaf) is not str or not has_reference(leaf):
        return leaf
    key = ".".join(place)
    found = {match[0]: _look_up(match[1], match[2], key) for match in _REFERENCE.finditer(leaf)}
    # A reference that stands alone keeps its value's type.
    plain = found[leaf] if leaf in found else _REFERENCE.sub(lambda match: str(found[match[0]]), leaf)
    secrets = {value: reference for reference, value in found.items() if isinstance(value, str)}
    return mark(plain, leaf, secrets)


def not_set(key: str, name: str) -> InputError:
    return InputError(f"{key} needs the environment variable {name}, which is unset or empty. Set it and start again.")


def _look_up(name: str, reading: str | None, key: str) -> Any:
    if reading == "part":
        raise InputError(
            f"{key} was cut out of the environment variable {name}, so it was not stored. "
            "Use the run's original config, or write the value here."
        )
    text = os.environ.get(name)
    if not text:
        raise not_set(key, name)
    if reading not in ("int", "float"):
        return text.strip() if reading else text
    number = as_number(text)
    if number is None or (reading == "int" and number % 1):
        noun = "whole number" if reading == "int" else "number"
        raise InputError(f"{key} needs a {noun} in the environment variable {name}.")
    return int(number) if reading == "int" else float(number)
