"""zerotrain: one config, any engine, the same result. Only the names here are public."""

import importlib
from typing import TYPE_CHECKING, Any

from zerotrain import protocols
from zerotrain.deepspeed_api import missing
from zerotrain.errors import InputError, TrainingError
from zerotrain.version import __version__

if TYPE_CHECKING:
    from zerotrain.api import evaluate, export, predict, train, wrap
    from zerotrain.deepspeed_api import zero
    from zerotrain.deepspeed_api.engine import DeepSpeedEngine
    from zerotrain.deepspeed_api.starting import add_config_arguments, init_distributed, initialize
    from zerotrain.engine.engine import Engine
    from zerotrain.protocols.step_result import StepResult
    from zerotrain.tensors.means import global_mean
    from zerotrain.training.hooks import Hook, Run
    from zerotrain.training.run.start import TrainResult

__all__ = [
    "DeepSpeedEngine",
    "Engine",
    "Hook",
    "InputError",
    "Run",
    "StepResult",
    "TrainResult",
    "TrainingError",
    "__version__",
    "add_config_arguments",
    "evaluate",
    "export",
    "global_mean",
    "init_distributed",
    "initialize",
    "predict",
    "protocols",
    "train",
    "wrap",
    "zero",
]

# These need torch, so they are imported at first use.
_MODULES = {
    "DeepSpeedEngine": "deepspeed_api.engine",
    "Engine": "engine.engine",
    "Hook": "training.hooks",
    "Run": "training.hooks",
    "StepResult": "protocols.step_result",
    "TrainResult": "training.run.start",
    "add_config_arguments": "deepspeed_api.starting",
    "evaluate": "api",
    "export": "api",
    "global_mean": "tensors.means",
    "init_distributed": "deepspeed_api.starting",
    "initialize": "deepspeed_api.starting",
    "predict": "api",
    "train": "api",
    "wrap": "api",
}
# DeepSpeed's `comm` has the functions of torch's own.
_ALIASES = {"zero": "zerotrain.deepspeed_api.zero", "comm": "torch.distributed"}


def __getattr__(name: str) -> Any:
    if name in _ALIASES:
        return importlib.import_module(_ALIASES[name])
    if name not in _MODULES:
        raise missing.refusal("deepspeed", name, missing.IN_THE_PACKAGE)
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
