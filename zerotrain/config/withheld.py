"""What a stored config leaves out: its secrets, and the values of environment variables."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from zerotrain.config.references import Marked, Place, has_reference, leaves, mark
from zerotrain.errors import InputError
from zerotrain.secrets import credentials, redaction
from zerotrain.secrets.redaction import MASK

# Short, and slow to compute, so that it tells a change and little else.
_CHECKSUM_BYTES = 4
_CHECKSUM_ROUNDS = 20_000


def secrets_of(values: Any) -> Iterator[str]:
    for place, leaf in leaves(values):
        yield from _secrets_at(place, leaf)


def masked(leaf: Any, place: Place) -> Any:
    """`leaf` with a mask in place of each secret."""
    secrets = _secrets_at(place, leaf)
    if secrets:
        leaf = redaction.replace_all(str(leaf), dict.fromkeys(secrets, MASK))
    # A type is a name in the code, however much it looks like a password.
    if not isinstance(leaf, str) or place[-1:] == ("type",):
        return leaf
    return redaction.redact(leaf)


def origin_of(leaf: Any, place: Place, variable: Marked | None) -> Marked | None:
    """How a checked value is stored, unless that is as it is. `variable` is its origin in the environment."""
    written = leaf if variable is None else variable.reference
    stored = masked(written, place)
    if stored is written or stored == written:  # NaN equals nothing.
        return variable
    secrets = dict.fromkeys(_secrets_at(place, written), MASK)
    if variable is None:
        return mark(leaf, stored, secrets)
    return mark(variable.plain, stored, secrets | variable.secrets)


def masked_keys(values: Any) -> list[Place]:
    """Where a stored config had a secret."""
    return [place for place, leaf in leaves(values) if any(MASK in text for text in (*place, _text(leaf)))]


def ask_for(places: Iterable[Place], other_way: str) -> InputError:
    keys = [".".join(place) for place in places]
    words = " ".join(f"{key}=..." for key in keys)
    return InputError(
        f"A secret is never stored, and this run had one in {', '.join(keys)}. "
        f"Give the whole value again, as in --cfg-options {words}, or {other_way}."
    )


def checksums(origins: Mapping[Place, Marked], salt: str) -> dict[str, str]:
    """One for each setting that came from a variable. A secret does not count, since it may be renewed."""
    found = {}
    for place, origin in origins.items():
        if not has_reference(origin.reference):
            continue
        text = str(masked(origin.plain, place)).encode(errors="surrogateescape")
        checksum = hashlib.pbkdf2_hmac("sha256", text, salt.encode(), _CHECKSUM_ROUNDS, _CHECKSUM_BYTES)
        found[".".join(place)] = checksum.hex()
    return found


def by_key(origins: Mapping[Place, Marked]) -> dict[str, str]:
    """The secrets that are long enough to be sought in other text. A key's second one is under "KEY #2"."""
    found = {}
    for place, origin in origins.items():
        of_variables = [text for text in origin.secrets if redaction.redact(text) == MASK]
        secrets = dict.fromkeys([*_secrets_at(place, origin.plain), *of_variables])
        for number, secret in enumerate(secrets, start=1):
            if len(secret) >= redaction.SHORTEST_SOUGHT:
                suffix = f" #{number}" if number > 1 else ""
                found[".".join(place) + suffix] = secret
    return found


def _secrets_at(place: Place, leaf: Any) -> list[str]:
    text = _text(leaf)
    return credentials.in_setting(place, text) if text else []


def _text(leaf: Any) -> str:
    """A password of digits is read as a number."""
    return str(leaf) if isinstance(leaf, str | int | float) and not isinstance(leaf, bool) else ""
