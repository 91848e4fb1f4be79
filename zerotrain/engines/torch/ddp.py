"""Stages 0 and 1 on torch."""

import contextlib
from typing import Any

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from zerotrain.engines import optimizers
from zerotrain.engines.contract import Piece, Setup, flat
from zerotrain.engines.replicated import NO_SECOND_SEND, Replicated, ddp_arguments
from zerotrain.runtime import devices


class DDP(Replicated):
    description = "torch DistributedDataParallel"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.module = setup.call_with_options(
            DistributedDataParallel, setup.root.to(devices.current()), **ddp_arguments(setup), **NO_SECOND_SEND
        )
        self.optimizer = setup.torch_optimizer()

    def forward(self, token: torch.Tensor, last: bool) -> torch.Tensor:
        with contextlib.nullcontext() if last else self.module.no_sync():
            return self.module(token)

    def backward(self, loss: torch.Tensor, last: bool) -> None:
        loss.backward()

    def update(self) -> None:
        self.optimizer.step()
        self.discard()


class ZeroRedundancy(DDP):
    description = "torch DistributedDataParallel with ZeroRedundancyOptimizer"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        cls, arguments = optimizers.torch_optimizer(setup.optimizer)
        self.sharded: Any = ZeroRedundancyOptimizer(setup.groups(), cls, parameters_as_bucket_view=True, **arguments)
        self.optimizer = self.sharded.optim
        mine = {id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]}
        self.mine = {name: parameter for name, parameter in self.parameters.items() if id(parameter) in mine}

    @property
    def param_groups(self) -> optimizers.Groups:
        return self.sharded.param_groups

    def pieces(self) -> dict[str, Piece]:
        return {name: Piece(0, flat(parameter), parameter) for name, parameter in self.mine.items()}

    def gradients(self) -> dict[str, torch.Tensor]:
        return {name: flat(parameter.grad) for name, parameter in self.mine.items()}

    def update(self) -> None:
        self.sharded.step()
        self.discard()

    def refresh(self) -> None:
        self.sharded._sync_params()
