"""DeepSpeed's stage 3 with its own NVMe offload of the weights and the optimizer. It needs libaio's headers."""

import tempfile
from pathlib import Path

import deepspeed
from deepspeed.ops.adam import DeepSpeedCPUAdam

from benchmarks.harness.peers.bare_deepspeed import DeepSpeed, connect
from zerotrain.bench.measure import Effort, Measurement, Stopwatch
from zerotrain.bench.peers.loop import time_loop
from zerotrain.config.schema import Config
from zerotrain.runtime.mesh import ranks
from zerotrain.training.job.building import build_dataset, build_seeded

# One for each parameter of a block of the GPT.
_BUFFERS = 12


class DeepSpeedNVMe(DeepSpeed):
    """It is tuned for memory: no weight stays on the host, and its buffers just hold the largest shard."""

    def __init__(self, config: Config, folder: str) -> None:
        self.folder = folder
        super().__init__(config, tuned=True)

    def wrap(self) -> None:
        connect(offloaded=True)
        disk = {"device": "nvme", "nvme_path": self.folder}
        largest_shard = 4 * self.config.model["width"] ** 2 // ranks.size()
        offload = {
            "offload_optimizer": disk,
            "offload_param": disk | {"buffer_size": largest_shard, "buffer_count": _BUFFERS, "max_in_cpu": 0},
        }
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": self.clip_norm,
            "zero_optimization": {"stage": 3} | self._tuning() | offload,
        }
        # The whole model would not fit. The GPT's own initialisation then sees no shapes, so the loss is another.
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = build_seeded(self.config, self.config.model, "model")
        self.parameters = sum(parameter.ds_numel for parameter in model.parameters())
        optimizer = DeepSpeedCPUAdam(self.groups(model), **self.adam)
        self.module, self.optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)


def measure(effort: Effort, config: Config) -> Measurement:
    """Its files lie below the config's `engine.offload_path`."""
    assert config.engine.offload_path
    Path(config.engine.offload_path).mkdir(parents=True, exist_ok=True)
    stopwatch = Stopwatch(effort)
    dataset = build_dataset(config, "train")
    with tempfile.TemporaryDirectory(dir=config.engine.offload_path) as folder:
        peer = DeepSpeedNVMe(config, folder)
        return time_loop(stopwatch, config, dataset, peer.step, config.optimizer.lr, peer.parameters)
