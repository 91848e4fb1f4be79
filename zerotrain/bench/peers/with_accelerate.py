"""Accelerate with its `DeepSpeedPlugin` at the config's stage, on the plugin's own defaults."""

import accelerate
import deepspeed
import torch
from torch import nn

from zerotrain.bench.peers.loop import make_optimizer
from zerotrain.config.schema import Config
from zerotrain.engine.backends.patching import patch
from zerotrain.runtime import devices
from zerotrain.runtime.mesh import ranks


class Accelerate:
    def __init__(self, model: nn.Module, config: Config) -> None:
        if not devices.on_gpu():
            # As in zerotrain. This collective needs another kernel, and leaves 66 MiB per rank in /dev/shm.
            patch(deepspeed.ops, "_probe_compatible_ops", lambda: {"deepspeed_shm_comm": False})
        engine = config.engine
        clip_norm = config.train.clip_norm or 0.0
        plugin = accelerate.DeepSpeedPlugin(
            zero_stage=engine.zero, gradient_accumulation_steps=1, gradient_clipping=clip_norm, zero3_init_flag=False
        )
        # It would take these from a DataLoader, and on a CPU it leaves the ranks to DeepSpeed and counts only one.
        batch = config.data.global_batch(ranks.size())
        plugin.deepspeed_config.update(train_batch_size=batch, train_micro_batch_size_per_gpu=batch // ranks.size())
        precision = "no" if engine.precision == "fp32" else engine.precision
        self._accelerator = accelerate.Accelerator(deepspeed_plugin=plugin, mixed_precision=precision)
        self.model, self.optimizer = self._accelerator.prepare(model, make_optimizer(model, config.optimizer))

    def backward(self, loss: torch.Tensor) -> None:
        """Under DeepSpeed this also clips and steps."""
        self._accelerator.backward(loss)

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()


set_up = Accelerate
