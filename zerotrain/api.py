"""Training from Python. Run the script alone for one rank, or under torchrun or an engine's launcher for several."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn, optim

from zerotrain import session
from zerotrain.config.checking import check_section
from zerotrain.config.resolving import check_config, override
from zerotrain.config.schema import EmaConfig, EngineConfig, OptimizerConfig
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
    """Train as `zerotrain train` does. Under a launcher, all ranks call it alike.

    The engine takes over the model's parameters, so read the trained ones from `work_dir / "model.safetensors"`.

    Args:
        config: The keys of a config file. The model, the data sets, the metric, the hooks and the optimizer may be
            objects that you built. A built optimizer needs the very model that it was built on.
        work_dir: The run folder, in place of the config's.
        resume: True goes on from the run folder's newest checkpoint, if it has one. A path names a checkpoint or run.
        finetune: A weights file, checkpoint or run to take the first weights from.

    Raises:
        InputError: The config, or something that it names, cannot be used.
        TrainingError: The run cannot go on.

    Example:
        config = dict(model=model, data=dict(train=dataset, batch_size=6), train=dict(epochs=2))
        result = zerotrain.train(config, work_dir="runs/first", resume=True)
    """
    checked = check_config(override(config, {"work_dir": str(work_dir)} if work_dir else {}))
    resume = resume if isinstance(resume, bool) else Path(resume)
    with session.inside_program(checked) as joined:
        return session.train(joined, "python", resume, Path(finetune) if finetune else None)


def wrap(
    model: nn.Module | Callable[[], nn.Module],
    *,
    engine: Mapping[str, Any] | None = None,
    optimizer: Mapping[str, Any] | optim.Optimizer | None = None,
    ema: Mapping[str, Any] | None = None,
) -> Engine:
    """Put a model under an engine, for a loop of your own. Under a launcher, all ranks call it alike.

    Args:
        model: A module whose `forward(batch)` returns the loss. Given a function that builds it, stage 3 never holds
            all of it on one rank.
        engine: The config's `engine` section.
        optimizer: The config's `optimizer` section, or an optimizer that you built on this very model. Its groups are
            read at each step, so your scheduler goes on working. `Engine.step` takes the place of its `step`.
        ema: The config's `ema` section, for a moving average of the weights.

    Raises:
        InputError: A setting cannot be used, or the optimizer cannot be sharded.

    Example:
        optimizer = torch.optim.NAdam(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2)
        engine = zerotrain.wrap(model, engine=dict(zero=3), optimizer=optimizer, ema=dict(decay=0.9))
        for batch in batches:
            engine.forward(batch)
            engine.backward()
            if engine.step(clip_norm=1.0).applied:
                scheduler.step()
        engine.save("last", extra=scheduler.state_dict())
    """
    settings = check_section(EngineConfig, engine or {}, "engine")
    if settings.memory is not None:
        raise InputError("engine.memory needs the data to plan with. Use zerotrain.train, or `zerotrain plan`.")
    rule = check_section(OptimizerConfig, optimizer or {}, "optimizer")
    average = None if ema is None else check_section(EmaConfig, ema, "ema")
    build = (lambda: model) if isinstance(model, nn.Module) else model
    return open_engine(build, session.join(settings), rule, ema=average)
