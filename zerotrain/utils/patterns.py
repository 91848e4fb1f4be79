"""Name patterns, as used for modules and parameters."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from zerotrain.errors import InputError
from zerotrain.utils.spelling import suggestion


def select(names: Iterable[str], patterns: Sequence[str], key: str) -> list[str]:
    """The names that any pattern matches, in their order. A pattern that matches nothing is an error."""
    names = list(names)
    chosen: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(name, uncompiled(pattern))}
        if not matches:
            raise InputError(f'{key}: "{pattern}" matches nothing in the model. {suggestion(pattern, names)}')
        chosen |= matches
    return [name for name in names if name in chosen]


def uncompiled(name: str) -> str:
    """Without the step that `torch.compile` puts into the names below a module."""
    return name.replace("_orig_mod.", "").removesuffix("._orig_mod")


def ancestors(name: str) -> list[str]:
    """For example, "a" and "a.b" of "a.b.c"."""
    return [name[:i] for i, char in enumerate(name) if char == "."]


def outermost(names: Sequence[str]) -> list[str]:
    """Drop the dotted names that lie inside another."""
    known = set(names)
    return [name for name in names if known.isdisjoint(ancestors(name))]
