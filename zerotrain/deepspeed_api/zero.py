"""`deepspeed.zero`: building a model in shards, and working on whole parameters."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from zerotrain.deepspeed_api import missing
from zerotrain.deepspeed_api.starting import init_distributed, refuse_other_parallelism
from zerotrain.engine.gating.registry import registry
from zerotrain.engine.gating.sharded_init import ShardedInit, building_in_shards
from zerotrain.runtime.mesh import ranks


@contextlib.contextmanager
def Init(
    module: nn.Module | None = None, data_parallel_group: Any = None, *, enabled: bool = True, **settings: Any
) -> Iterator[None]:
    """A model that is built inside is never whole on one rank, and has the first weights of a plain process.

    Its type and its place are those of the ds_config that `initialize` is given, so the other `settings` are not used.
    """
    refuse_other_parallelism(
        data_parallel_group=None if data_parallel_group is torch.distributed.group.WORLD else data_parallel_group,
        mpu=settings.get("mpu"),
        sequence_data_parallel_group=settings.get("sequence_data_parallel_group"),
    )
    init_distributed()
    if not enabled or ranks.size() == 1 or building_in_shards():
        yield
        return
    made: list[weakref.ref[nn.Parameter]] = []

    def note(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        made.append(weakref.ref(parameter))

    init = ShardedInit(ranks.mesh)
    with register_module_parameter_registration_hook(note), init:
        yield
    init.hand_to_parameters(parameter for reference in made if (parameter := reference()) is not None)


@contextlib.contextmanager
def GatheredParameters(
    params: Iterable[torch.Tensor] | torch.Tensor,
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """Inside, one rank alone may read these parameters, or change them if it is the `modifier_rank`."""
    given = [params] if isinstance(params, torch.Tensor) else list(params or ())
    parameters = [parameter for parameter in given if enabled and isinstance(parameter, nn.Parameter)]
    with contextlib.ExitStack() as whole:
        for init in building_in_shards():
            whole.enter_context(init.keeping_whole())
        for parameter in parameters:
            # Any use of its values gathers it.
            parameter.detach().view_as(parameter)
        yield
        if modifier_rank is not None and ranks.size() > 1:
            for parameter in parameters:
                _take_from(modifier_rank, parameter)
    records = [registry.parameters.get(id(parameter)) for parameter in parameters]
    for release in dict.fromkeys(record.release_copies for record in records if record):
        release()


def _take_from(rank: int, parameter: torch.Tensor) -> None:
    own = parameter.detach()
    values = own.clone(memory_format=torch.contiguous_format)
    ranks.mesh.world.broadcast(values, rank)
    # Under an engine, all ranks write a weight or none does.
    if ranks.all_max(not torch.equal(own, values))[0]:
        own.copy_(values)


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """There is nothing to do, since a weight is gathered wherever it is used."""


def __getattr__(name: str) -> Any:
    raise missing.refusal("deepspeed.zero", name, missing.IN_ZERO)
