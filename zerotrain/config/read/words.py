"""Parses the value of a --cfg-options word: mmengine's forms, but quotes, spaces and zeros in front are kept."""

import re
from typing import Any

from zerotrain.inputs.untrusted import MAX_DEPTH
from zerotrain.utils.numbers import plain_number

_BRACKETS = {"[": "]", "(": ")"}
# A quote opens a string only where an item starts, so that an apostrophe is a letter.
_TOKEN = re.compile(r"""(?:^|(?<=[\[(,]))\s*(?:"[^"]*"|'[^']*')|.""", re.DOTALL)
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")


def parse_word(text: str) -> Any:
    """Raises ValueError if a list's brackets do not balance."""
    # mmengine's manual puts lists in quotes, which reach us when no shell is in between.
    if _QUOTED.fullmatch(text) and _is_bracketed(text[1:-1]):
        text = text[1:-1]
    return _value(text)


def _value(text: str) -> Any:
    text = text.strip()
    if _QUOTED.fullmatch(text):
        return text[1:-1]
    if "," in text:
        items = _items(text)
        if len(items) > 1:
            return _values(items)
    if _is_bracketed(text):
        values = _values(_items(text[1:-1]))
        return values if text[0] == "[" else tuple(values)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?(inf|infinity|nan)", text, re.IGNORECASE):
        return float(text)
    number = plain_number(text)
    if number is not None:
        return number
    return None if text == "None" else text


def _values(items: list[str]) -> list[Any]:
    has_closing_comma = not items[-1].strip()
    if has_closing_comma:
        items = items[:-1]
    return [_value(item) for item in items]


def _is_bracketed(text: str) -> bool:
    return len(text) > 1 and _BRACKETS.get(text[0]) == text[-1]


def _items(text: str) -> list[str]:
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
