"""zerotrain: one config, any engine, the same result. Only the names here are public."""

import importlib
from typing import TYPE_CHECKING, Any

from zerotrain import protocols
from zerotrain.errors import InputError, TrainingError
from zerotrain.version import __version__

if TYPE_CHECKING:
    from zerotrain.api import evaluate, predict, train, wrap
    from zerotrain.engine.engine import Engine
    from zerotrain.protocols.step_result import StepResult
    from zerotrain.tensors.means import global_mean
    from zerotrain.training.hooks import Hook, Run
    from zerotrain.training.run.start import TrainResult

__all__ = [
    "Engine",
    "Hook",
    "InputError",
    "Run",
    "StepResult",
    "TrainResult",
    "TrainingError",
    "__version__",
    "evaluate",
    "global_mean",
    "predict",
    "protocols",
    "train",
    "wrap",
]

# These need torch, so they are imported at first use.
_MODULES = {
    "Engine": "engine.engine",
    "Hook": "training.hooks",
    "Run": "training.hooks",
    "StepResult": "protocols.step_result",
    "TrainResult": "training.run.start",
    "evaluate": "api",
    "global_mean": "tensors.means",
    "predict": "api",
    "train": "api",
    "wrap": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'zerotrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
