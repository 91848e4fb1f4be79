"""Stages 0 and 1 on torch."""

import contextlib
from typing import Any

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from zerotrain.engine.backends.contract import Piece, Placeholder, Setup, flat
from zerotrain.engine.backends.replicated import NO_SECOND_SEND, Replicated, ddp_arguments
from zerotrain.runtime import devices
from zerotrain.torch_internals import broadcast_owned_parameters, remove_ddp_hooks


class DDP(Replicated):
    description = "torch DistributedDataParallel"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.module = setup.call_with_options(
            DistributedDataParallel, setup.root.to(devices.current()), **ddp_arguments(setup), **NO_SECOND_SEND
        )

    def forward(self, token: torch.Tensor, last: bool) -> torch.Tensor:
        with contextlib.nullcontext() if last else self.module.no_sync():
            return self.module(token)

    def backward(self, loss: torch.Tensor, last: bool) -> None:
        loss.backward()

    def close(self) -> None:
        remove_ddp_hooks(self.module)


class ZeroRedundancy(DDP):
    description = "torch DistributedDataParallel with ZeroRedundancyOptimizer"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        parameters = list(self.parameters.values())
        self.sharded: Any = ZeroRedundancyOptimizer(parameters, Placeholder, parameters_as_bucket_view=True)
        mine = {id(parameter) for parameter in self.sharded.optim.param_groups[0]["params"]}
        self.mine = {name: parameter for name, parameter in self.parameters.items() if id(parameter) in mine}

    def pieces(self) -> dict[str, Piece]:
        return {name: Piece(0, flat(parameter)) for name, parameter in self.mine.items()}

    def gradients(self) -> dict[str, torch.Tensor]:
        return {name: flat(parameter.grad) for name, parameter in self.mine.items()}

    def refresh(self) -> None:
        broadcast_owned_parameters(self.sharded)
