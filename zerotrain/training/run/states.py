"""Keeps the config's secrets out of the state that hooks and streams save, and puts today's values back on a resume."""

import logging
import re
from collections.abc import Callable
from typing import Any

from zerotrain.config.read.resolving import secrets_by_key
from zerotrain.config.schema import Config
from zerotrain.secrets import redaction

log = logging.getLogger(__name__)

_STAND_IN = re.compile(r"\{\{secret of (.+?)\}\}")


def without_secrets(state: Any, config: Config) -> Any:
    """`state` is plain values. Each secret gives way to the key that it came from."""
    stand_ins = {secret: f"{{{{secret of {key}}}}}" for key, secret in secrets_by_key(config).items()}
    if not stand_ins:
        return state
    return _with_texts(state, lambda text: redaction.replace_all(text, stand_ins))


def with_secrets(state: Any, config: Config) -> Any:
    secrets = secrets_by_key(config)
    missing = set()

    def secret_for(stand_in: re.Match[str]) -> str:
        if stand_in[1] not in secrets:
            missing.add(stand_in[1])
        return secrets.get(stand_in[1], stand_in[0])

    restored = _with_texts(state, lambda text: _STAND_IN.sub(secret_for, text))
    for key in sorted(missing):
        log.warning(f"The saved state of a hook or a stream had the secret in {key}, which this config lacks.")
    return restored


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if type(value) is str:
        return change(value)
    if isinstance(value, dict):
        return type(value)({_with_texts(key, change): _with_texts(item, change) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(_with_texts(item, change) for item in value)
    return value
