"""Completes a config's settings from the signature of what they build."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any


def with_defaults(factory: Callable[..., Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(factory).parameters
    return {name: p.default for name, p in parameters.items() if p.default is not p.empty} | dict(settings)
