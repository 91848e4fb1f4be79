"""Takes the secrets out of any text that zerotrain shows or stores."""

import functools
import json
import os
import re
import sys
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence

from zerotrain.secrets import credentials

MASK = "{{secret}}"
# A shorter value, such as "train", turns up in messages by chance.
SHORTEST_SOUGHT = 6

_STAND_IN = r"\{\{(?:secret|\$\w+(?::|\|\w+))\}\}"
# Images for notebooks and databases come with passwords such as "jupyter", which are also the names of their folders.
_PLAIN_WORD = re.compile(r"[a-z]{,11}")
_known: set[str] = set()


def learn(secrets: Iterable[str]) -> None:
    """From now on, these are taken out wherever they stand."""
    _known.update(secrets)


def redact(text: str, references: Mapping[str, str] | None = None, mask: str = MASK, is_code: bool = True) -> str:
    """`text` with `mask` in place of each secret, and with `references` in place of the texts that they stand for."""
    stand_ins = dict.fromkeys(_all_known(), mask) | dict(references or {})
    replacements: dict[str, str] = {}
    for secret, stand_in in stand_ins.items():
        if len(secret) >= SHORTEST_SOUGHT:
            replacements |= dict.fromkeys(_spellings(secret), stand_in)
    return mask_by_form(replace_all(text, replacements), mask, is_code)


def mask_by_form(text: str, mask: str = MASK, is_code: bool = True) -> str:
    """Only the secrets that `text` itself gives away."""
    parts = []
    done = 0
    for start, end in sorted(credentials.in_text(text, is_code)):
        if start >= done:
            parts += [text[done:start], mask]
        done = max(done, end)
    return "".join(parts) + text[done:]


def redact_command(words: Sequence[str]) -> list[str]:
    """Its place in a command gives away even a secret that is too short to be sought."""
    redacted = list(words)
    for number, secret in credentials.in_command(words):
        before, found, after = redacted[number].rpartition(secret)
        if found:
            redacted[number] = before + MASK + after
    return [redact(word) for word in redacted]


def replace_all(text: str, replacements: Mapping[str, str]) -> str:
    """In one pass and the longest first, since one value may lie within another, or within what stands for one."""
    choices = [_STAND_IN, *map(re.escape, sorted(replacements, key=len, reverse=True))]
    return re.sub("|".join(choices), lambda match: replacements.get(match[0], match[0]), text)


def _all_known() -> set[str]:
    """The environment is read anew, since a program may load its .env file at any time."""
    secrets = _known | _in_command(tuple(sys.argv))
    for name in os.environ:
        secrets |= _in_variable(name, os.environ.get(name, ""))
    return secrets


@functools.lru_cache(maxsize=1)
def _in_command(words: tuple[str, ...]) -> set[str]:
    return {secret for _, secret in credentials.in_command(words)}


@functools.lru_cache(maxsize=4096)
def _in_variable(name: str, value: str) -> set[str]:
    return {secret for secret in credentials.in_setting([name], value.strip()) if not _PLAIN_WORD.fullmatch(secret)}


@functools.lru_cache(maxsize=4096)
def _spellings(secret: str) -> set[str]:
    """As it is, in Python's and JSON's quotes, and in an address."""
    escaped = urllib.parse.quote(secret, safe="", errors="surrogateescape")
    spellings = {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], escaped, urllib.parse.unquote(secret)}
    return {spelling for spelling in spellings if len(spelling) >= SHORTEST_SOUGHT}
