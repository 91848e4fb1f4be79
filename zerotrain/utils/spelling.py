"""Misspellings: of a name in a config, and of a method that zerotrain would call on a user's object."""

import ast
import difflib
import inspect
import linecache
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType
from typing import Any

Methods = Mapping[str, Callable[..., Any]]

# Among shorter words, another letter makes another word, as in `close` and `clone`.
_LONG_WORD = 7


def suggestion(word: str, known: Iterable[str]) -> str:
    """The sentence that follows an unknown name: the nearest known one, or all of them."""
    names = sorted(known)
    if not names:
        return "There are none to choose from."
    close = difflib.get_close_matches(word, names, n=1)
    if close:
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(names[:40])}."


def near_misses(thing: Any, methods: Methods, loosely: bool) -> Iterator[tuple[str, str]]:
    """Each such name, and the one of `methods` that it resembles.

    A method that the user's code names is a helper, and one from an installed package is not the user's.
    """
    members = ((name, getattr(member, "__func__", member)) for name, member in inspect.getmembers_static(thing))
    functions = {name: inspect.unwrap(member) for name, member in members if inspect.isfunction(member)}
    codes = {name: function.__code__ for name, function in functions.items() if inspect.isfunction(function)}
    helpers = {name for caller, code in codes.items() for name in _names_in(code) if name != caller}
    for name, code in codes.items():
        if name in methods or name in helpers or name.startswith("_") or "-packages/" in code.co_filename:
            continue
        meant = _nearest_event(name, methods) if loosely else _typo_of(name, getattr(thing, name), methods)
        if meant and not _is_used_in(code.co_filename, name):
            yield name, meant


def is_like_an_event(name: str) -> bool:
    return name.lower().startswith(("before", "after", "on_"))


def _nearest_event(name: str, methods: Methods) -> str | None:
    cutoff = 0.0 if is_like_an_event(name) else 0.8
    return next(iter(difflib.get_close_matches(name.lower(), list(methods), n=1, cutoff=cutoff)), None)


def _typo_of(name: str, own: Callable[..., Any], methods: Methods) -> str | None:
    """The method that it differs from by one typo, if it takes the same arguments."""
    written = name.lower().replace("_", "")
    for meant, method in methods.items():
        if written.isalpha() and _is_one_typo(written, meant.replace("_", "")):
            try:
                inspect.signature(own).bind(*range(method.__code__.co_argcount - 1))
            except TypeError:
                continue
            return meant
    return None


def _is_one_typo(written: str, right: str) -> bool:
    """A letter too many or too few, two swapped, or in a long word a wrong one. The first letter must be right."""
    same = 0
    while same < min(len(written), len(right)) and written[same] == right[same]:
        same += 1
    rest = written[same:]
    wanted = right[same:]
    if same == 0:
        return False
    is_swapped = rest[1::-1] + rest[2:] == wanted
    is_wrong = rest[1:] == wanted[1:] and len(right) >= _LONG_WORD
    return rest[1:] == wanted or rest == wanted[1:] or is_swapped or is_wrong


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _is_used_in(file: str, name: str) -> bool:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        # A notebook's cell need not be Python.
        return False
    uses = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr == name)
    # A use on `self` is another class's, or it would have been found in this one's code.
    return any(ast.unparse(use.value) != "self" for use in uses)
