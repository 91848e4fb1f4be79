"""Lightning Fabric: DDP at stage 0, and otherwise `ModelParallelStrategy` with FSDP2 on each block, as it advises."""

import functools
from typing import Any

import lightning_fabric
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from zerotrain.bench.peers.loop import make_optimizer
from zerotrain.config.schema import Config
from zerotrain.runtime import devices
from zerotrain.runtime.mesh import ranks
from zerotrain.utils.patterns import outermost

_PRECISIONS: dict[str, Any] = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


class Fabric:
    def __init__(self, model: nn.Module, config: Config) -> None:
        strategy: Any = "ddp"
        if config.engine.zero:
            shard = functools.partial(_shard, reshard=config.engine.zero == 3)
            strategy = lightning_fabric.strategies.ModelParallelStrategy(shard, ranks.size(), 1)
        self._clip_norm = config.train.clip_norm
        precision = _PRECISIONS[config.engine.precision]
        self._fabric = lightning_fabric.Fabric(
            accelerator=devices.current().type, strategy=strategy, devices=ranks.size(), precision=precision
        )
        self._fabric.launch()
        self.model = self._fabric.setup_module(model)
        self.optimizer: Any = self._fabric.setup_optimizers(make_optimizer(model, config.optimizer))

    def backward(self, loss: torch.Tensor) -> None:
        self._fabric.backward(loss)

    def update(self) -> None:
        if self._clip_norm:
            self._fabric.clip_gradients(self.model, self.optimizer, max_norm=self._clip_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()


def _shard(model: Any, mesh: Any, reshard: bool) -> Any:
    lists = outermost([name for name, module in model.named_modules() if isinstance(module, nn.ModuleList)])
    for part in (*(block for name in lists for block in model.get_submodule(name)), model):
        fully_shard(part, mesh=mesh["data_parallel"], reshard_after_forward=reshard)
    return model


set_up = Fabric
