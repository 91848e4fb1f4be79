"""`initialize`, and the two functions that a script calls before it."""

import argparse
import datetime
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from zerotrain import api, session
from zerotrain.config.build import locate
from zerotrain.config.checking import check_section
from zerotrain.config.schema import EngineConfig
from zerotrain.deepspeed_api import missing
from zerotrain.deepspeed_api.engine import DeepSpeedEngine, data_loader
from zerotrain.deepspeed_api.scheduler import build_scheduler
from zerotrain.errors import InputError
from zerotrain.integrations.ds_config.reading import DsConfigLike, read_ds_config
from zerotrain.integrations.ds_config.translation import translate
from zerotrain.runtime.mesh import ranks

_ADAMS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add DeepSpeed's flags to a script's parser, and return it.

    Example:
        arguments = zerotrain.add_config_arguments(argparse.ArgumentParser()).parse_args([])
    """
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="a flag for the script's own use")
    group.add_argument("--deepspeed_config", metavar="FILE", help="the ds_config.json")
    return parser


def init_distributed(
    dist_backend: str | None = None, *, timeout: datetime.timedelta | None = None, **settings: Any
) -> None:
    """Join the job that a launcher started, or make one of a single rank. The device decides on the backend.

    Example:
        zerotrain.init_distributed()
        rank = torch.distributed.get_rank()
    """
    engine = {"timeout": timeout.total_seconds()} if timeout else {}
    session.join(check_section(EngineConfig, engine, "init_distributed"))


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: torch.optim.Optimizer | Callable[..., torch.optim.Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int | None = None,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: DsConfigLike | None = None,
    mesh_param: Any = None,
    config_params: DsConfigLike | None = None,
    *,
    backend: str | None = None,
    engine: Mapping[str, Any] | None = None,
    accept: Sequence[str] = (),
) -> tuple[DeepSpeedEngine, Any, DataLoader[Any] | None, Any]:
    """`deepspeed.initialize`, with its arguments. It returns the engine, the optimizer, the loader and the scheduler.

    Args:
        backend: The engine that shards. By default it is the launcher's, or else DeepSpeed.
        engine: Keys of the config's `engine` section, on top of the ds_config.
        accept: The config's `train.accept`: the departures from the plain loop that you accept.

    Raises:
        InputError: The ds_config or an argument asks for what zerotrain does not have.

    Example:
        ds_config = dict(train_batch_size=4, optimizer=dict(type="Adam"), zero_optimization=dict(stage=3))
        engine, *_ = zerotrain.initialize(model=model, config=ds_config, backend="torch")
        for x, y in loader:
            engine.backward(criterion(engine(x.to(engine.device)), y.to(engine.device)))
            engine.step()
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"initialize needs model=, a torch.nn.Module, and is given {type(model).__name__}.")
    refuse_other_parallelism(mpu=mpu, mesh_param=mesh_param)
    _refuse_deepspeeds_modules(model)
    source = _the_config(config, config_params, getattr(args, "deepspeed_config", None))
    values = read_ds_config(source)
    own = {"optimizer": optimizer, "scheduler": lr_scheduler}
    wanted = {key: value for key, value in values.items() if own.get(key) is None}

    chosen = dict(engine or {}) | ({"backend": backend} if backend else {})
    joining = {key: chosen[key] for key in ("backend", "timeout", "allocator") if key in chosen}
    backend = session.join(check_section(EngineConfig, joining, "engine")).backend
    origin = "The ds_config" if isinstance(source, Mapping) else source
    translation = translate(wanted, origin, str(backend), ranks.size(), None)

    parameters = list(model.parameters() if model_parameters is None else model_parameters)
    built = _optimizer_of(optimizer, translation.optimizer, parameters)
    if callable(lr_scheduler):
        lr_scheduler = lr_scheduler(built)
    elif translation.scheduler and built:
        lr_scheduler = build_scheduler(built, translation.scheduler.name, translation.scheduler.params)

    # Under DeepSpeed, BatchNorm sees each rank's samples alone.
    settings = {"backend": backend, "sync_bn": False} | translation.engine | chosen
    wrapped = api.wrap(model, engine=settings, optimizer=built, accept=accept)
    facade = DeepSpeedEngine(wrapped, values, translation, built, lr_scheduler, collate_fn)
    if training_data is not None:
        facade.training_dataloader = data_loader(training_data, translation, collate_fn)
    return facade, built, facade.training_dataloader, lr_scheduler


def refuse_other_parallelism(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InputError(f"{name}= splits a model among ranks. {missing.IN_THE_PACKAGE['moe']}")


def _refuse_deepspeeds_modules(model: nn.Module) -> None:
    for name, module in model.named_modules():
        for cls in type(module).__mro__:
            if cls.__module__.startswith(("deepspeed.runtime.pipe", "deepspeed.moe", "deepspeed.sequence")):
                way_out = missing.IN_THE_PACKAGE["pipe" if ".pipe" in cls.__module__ else "moe"]
                raise InputError(f"{name or 'The model'} is DeepSpeed's {cls.__name__}. {way_out}")


def _the_config(*given: DsConfigLike | None) -> DsConfigLike:
    sources = [source for source in given if source is not None]
    if len(sources) != 1:
        raise InputError("Give initialize exactly one ds_config: as config=, or with --deepspeed_config in its args.")
    return sources[0]


def _optimizer_of(given: Any, section: dict[str, Any] | None, parameters: list[Any]) -> Any:
    """None for a model that is only run."""
    if given is not None:
        return given if hasattr(given, "param_groups") else given(parameters)
    if section is None:
        return None
    arguments = {key: value for key, value in section.items() if key not in ("type", "idle")}
    if section["type"] in _ADAMS:
        cls: Any = _ADAMS[section["type"]]
    else:
        cls = locate(section["type"], "optimizer")
    try:
        optimizer = cls(parameters, **arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"optimizer.params: {cls.__name__} refuses them. {error}") from None
    if section["type"] in _ADAMS:
        # Given to the constructor, it would look at weights that are not yet on their device.
        for group in optimizer.param_groups:
            group["fused"] = True
    return optimizer
