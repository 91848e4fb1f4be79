"""Training from Python. Run the script alone for one rank, or under torchrun or an engine's launcher for several."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from zerotrain import session
from zerotrain.config.checking import check_section
from zerotrain.config.resolving import check_config, override
from zerotrain.config.schema import EngineConfig, OptimizerConfig
from zerotrain.engines.engine import Engine
from zerotrain.engines.wrapping import open_engine
from zerotrain.errors import InputError
from zerotrain.training.start import TrainResult


def train(
    config: Mapping[str, Any],
    *,
    work_dir: str | Path | None = None,
    resume: bool | str | Path = False,
    finetune: str | Path | None = None,
) -> TrainResult:
    """Train as `zerotrain train` does. Wherever the config takes a `type`, it also takes an object that you built.

    The engine takes over the model's parameters, so read the trained ones from `work_dir / "model.safetensors"`.
    """
    checked = check_config(override(config, {"work_dir": str(work_dir)} if work_dir else {}))
    resume = resume if isinstance(resume, bool) else Path(resume)
    with session.inside_program(checked) as joined:
        return session.train(joined, "python", resume, Path(finetune) if finetune else None)


def wrap(
    model: nn.Module | Callable[[], nn.Module],
    *,
    engine: Mapping[str, Any] | None = None,
    optimizer: Mapping[str, Any] | None = None,
) -> Engine:
    """Put a model under an engine, for a loop of your own. `engine` and `optimizer` are those config sections.

    Given a function that builds the model, stage 3 never holds all of it on one rank.
    """
    settings = check_section(EngineConfig, engine or {}, "engine")
    if settings.memory is not None:
        raise InputError("engine.memory needs the data to plan with. Use zerotrain.train, or `zerotrain plan`.")
    return open_engine(
        (lambda: model) if isinstance(model, nn.Module) else model,
        session.join(settings),
        check_section(OptimizerConfig, optimizer or {}, "optimizer"),
    )
