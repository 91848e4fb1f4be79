"""Completes a config's settings from the signature of what they build."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any


def with_defaults(factory: Callable[..., Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(factory).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return defaults | dict(settings)
