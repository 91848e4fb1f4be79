"""The one way to replace something inside an engine."""

import contextlib
from collections.abc import Iterator
from typing import Any


def patch(owner: Any, name: str, replacement: Any) -> Any:
    """Return what stood there. Plain assignment would succeed, and do nothing, once the engine renames it."""
    if not hasattr(owner, name):
        label = getattr(owner, "__name__", type(owner).__name__)
        raise RuntimeError(
            f"{label} has no {name}, which zerotrain replaces. Install the engine's version that zerotrain pins."
        )
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    return original


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    original = patch(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
