"""Imports of large libraries."""

import gc
import importlib
from types import ModuleType


def import_large(module: str) -> ModuleType:
    """The collector pauses meanwhile. It would walk an engine's million new objects again and again, for seconds."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        if was_enabled:
            gc.enable()
