"""Which spellings are numbers."""

import contextlib
import math
import re

# 000010 is a frame and 2011_09_26 a date, so zeros in front and odd groups of digits make a word text.
_WHOLE = r"(?:0|[1-9][0-9]*|[1-9][0-9]{0,2}(?:_[0-9]{3})+)"
_EXPONENT = r"(?:[eE][-+]?[0-9]+)"
_PLAINLY = re.compile(rf"[-+]?(?:{_WHOLE}{_EXPONENT}?|(?:[0-9][0-9_]*\.[0-9_]*|\.[0-9][0-9_]*){_EXPONENT}?)")
_CLOCK = re.compile(r"[0-9]+(?::[0-5]?[0-9]){1,2}")


def as_number(text: str) -> int | float | None:
    """The finite number in `text`, for a place where only a number will do."""
    with contextlib.suppress(ValueError):
        return int(text)
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def plain_number(word: str) -> int | float | None:
    """The number that an unquoted word is, for a place where text would do as well."""
    return as_number(word) if _PLAINLY.fullmatch(word) else None


def as_seconds(text: str) -> int | float | None:
    """Like `as_number`, and also 30:00 or 1:30:00."""
    if _CLOCK.fullmatch(text):
        return sum(int(part) * 60**power for power, part in enumerate(reversed(text.split(":"))))
    return as_number(text)
