"""How much a config may hold. Aliases and `{{_base_.x}}` would let a few lines stand for billions of values."""

from typing import Any

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import MAX_DEPTH, MIB, Limit, too_deep

YAML_CONFIG = Limit("a YAML config", 4 * MIB)
# A run's config.json spells out what a Python config has computed, such as a weight for each sample.
CONFIG = Limit("a config with its bases", 64 * MIB)
MOST_FILES = 256
LONGEST_CHAIN = 32
MOST_COPIES = 100_000
MOST_DIGITS = 300
_CHARACTERS_PER_VALUE = 16
_TOO_LARGE = 10**MOST_DIGITS


def count_of(text: str | bytes) -> int:
    """How many values a text counts as."""
    return 1 + len(text) // _CHARACTERS_PER_VALUE


def check_count(values: int, characters: int) -> None:
    """A value takes at least a character to write, so only copies can outnumber the characters."""
    if values > characters + MOST_COPIES:
        raise InputError(
            f"its aliases and references stand for more than {MOST_COPIES:,} values, which is the limit. "
            "A Python config can compute that many."
        )


def too_many_digits() -> InputError:
    return InputError(f"it has a number of more than {MOST_DIGITS} digits, which is the limit. Put text in quotes.")


def check_values(value: Any, characters: int) -> None:
    """`value` was read from that many characters. Its parts may be shared, so the walk ends at the limit."""
    count = 0
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, dict | list | tuple | set):
                count += len(item)
                below += item
                if isinstance(item, dict):
                    below += item.values()
            elif isinstance(item, str | bytes):
                count += count_of(item) - 1
            elif isinstance(item, int) and abs(item) >= _TOO_LARGE:
                raise too_many_digits()
            check_count(count, characters)
        level = below
    if level:
        raise too_deep("it")
