"""DDP at stage 0, with ZeroRedundancyOptimizer at stage 1, and FSDP2 at stages 2 and 3."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness.peers.loop import Peer
from zerotrain.config.schema import Config
from zerotrain.runtime import devices
from zerotrain.runtime.mesh import ranks


class DDP(Peer):
    def wrap(self) -> None:
        model = self.build_model().to(devices.current())
        tuning: dict[str, Any] = {"gradient_as_bucket_view": True, "bucket_cap_mb": self.bucket_elements * 4 / 2**20}
        self.module = DistributedDataParallel(model, **(tuning if self.tuned else {}))
        adam: dict[str, Any] = self.adam | {"fused": self.tuned or None}
        if self.stage == 0:
            self.optimizer = torch.optim.AdamW(self.groups(model), **adam)
        else:
            self.optimizer = ZeroRedundancyOptimizer(
                self.groups(model), torch.optim.AdamW, parameters_as_bucket_view=self.tuned, **adam
            )

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def update(self) -> None:
        if self.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.module.parameters(), self.clip_norm, foreach=self.tuned or None)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, folder: Path) -> None:
        if self.stage == 1:
            self.optimizer.consolidate_state_dict()
        if ranks.rank() == 0:
            torch.save({"model": self.module.state_dict(), "optimizer": self.optimizer.state_dict()}, folder / "all.pt")


class FSDP2(DDP):
    def wrap(self) -> None:
        model = self.build_model()
        self.module = model
        arguments: dict[str, Any] = {
            "mesh": init_device_mesh(devices.current().type, (ranks.size(),)),
            "mp_policy": MixedPrecisionPolicy(param_dtype=torch.bfloat16 if self.half else None),
        }
        for block in model.blocks:
            fully_shard(block, reshard_after_forward=self.stage == 3, **arguments)
        fully_shard(model, **arguments)
        adam: dict[str, Any] = self.adam | {"fused": self.tuned or None}
        self.optimizer = torch.optim.AdamW(self.groups(model), **adam)

    def save(self, folder: Path) -> None:
        model, optimizer = get_state_dict(self.module, self.optimizer)
        checkpoint.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder)


def make_peer(config: Config, tuned: bool) -> Peer:
    if config.engine.zero < 2:
        return DDP(config, tuned)
    return FSDP2(config, tuned)
