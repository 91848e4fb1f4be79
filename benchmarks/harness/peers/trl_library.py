"""Finds TRL, which `make setup-zoo` keeps outside the environment."""

import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

ZOO = Path(__file__).resolve().parents[3] / ".zoo"


def absence() -> str | None:
    """What to do, if TRL is not there."""
    if (ZOO / "trl").is_dir():
        return None
    return f"TRL is not in {ZOO}. Run: make setup-zoo"


def import_trl() -> ModuleType:
    """TRL alone. With the whole folder on the path, transformers would also import its torchvision."""
    if "trl" not in sys.modules:
        spec = importlib.machinery.PathFinder.find_spec("trl", [str(ZOO)])
        if spec is None or spec.loader is None:
            raise ModuleNotFoundError(absence())
        sys.modules["trl"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["trl"])
    return importlib.import_module("trl")
