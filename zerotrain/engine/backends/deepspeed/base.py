"""What DeepSpeed's stages share: starting it, its Adam kernels, and driving its engine."""

from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

from zerotrain.engine.backends import host_collectives
from zerotrain.engine.backends.contract import Adapter, Kernel, Setup
from zerotrain.engine.backends.deepspeed.adam import provide_kernel
from zerotrain.engine.backends.deepspeed.settings import deepspeed_config
from zerotrain.engine.backends.patching import patch, patched
from zerotrain.errors import InputError
from zerotrain.runtime import devices


def connect(setup: Setup) -> dict[str, Any]:
    """Let DeepSpeed use the job's process group, and return its checked config."""
    if not devices.on_gpu():
        # Its shared-memory collective is no faster than gloo, and leaves 66 MiB per rank in /dev/shm.
        # Merely reading its table of ops would spend seconds on probing each.
        patch(deepspeed.ops, "_probe_compatible_ops", lambda: {"deepspeed_shm_comm": False})
        # It refuses fp16 weights unless oneDNN has fp16 kernels, but torch has portable ones.
        patch(get_accelerator(), "is_fp16_supported", lambda: True)
    deepspeed.init_distributed()
    if not devices.on_gpu():
        patch(deepspeed.comm.comm.cdb, "all_gather_function", host_collectives.all_gather)
        patch(deepspeed.comm.comm.cdb, "reduce_scatter_function", host_collectives.reduce_scatter)
    config = deepspeed_config(setup)
    try:
        deepspeed.DeepSpeedConfig(config)
    except (ValueError, AssertionError) as error:
        raise InputError(f"DeepSpeed refuses engine.options.deepspeed: {error}") from None
    return config


class DeepSpeedAdapter(Adapter):
    def start(self, setup: Setup, config: dict[str, Any]) -> None:
        self.description = f"DeepSpeed {deepspeed.__version__}, stage {setup.engine.zero}"
        self.parameters = setup.root.all_parameters()
        self.offloaded = setup.engine.offload != "none"
        # The ranks have the same weights already.
        with patched(deepspeed.DeepSpeedEngine, "_broadcast_model", lambda _engine: None):
            self.engine, self.zero, *_ = deepspeed.initialize(
                model=setup.root, optimizer=setup.placeholder(), config=config
            )

    def forward(self, token: torch.Tensor, last: bool) -> torch.Tensor:
        self.engine.set_gradient_accumulation_boundary(last)
        return self.engine(token)

    def backward(self, loss: torch.Tensor, last: bool) -> None:
        # Given the very tensor that it returned, stage 0 divides by the number of micro-batches regardless.
        self.engine.backward(loss.clone(), scale_wrt_gas=False)

    def adam_kernel(self) -> Kernel:
        cls, decoupled = (DeepSpeedCPUAdam, "adamw_mode") if self.offloaded else (FusedAdam, "adam_w_mode")
        return Kernel(cls, decoupled, provide_kernel(self.offloaded))

    def close(self) -> None:
        self.engine.destroy()


class ZeroAdapter(DeepSpeedAdapter):
    """DeepSpeed clears its gradient buffers only in a step. One that finds an infinite norm does nothing else."""

    def never_update(self, norm_method: str, infinite: Any) -> None:
        patch(self.zero, norm_method, lambda: infinite)
        patch(self.zero, "check_overflow", lambda *_args, **_kwargs: None)
        # Its loss scale is fixed, so all that this would do is report an overflow at every step.
        patch(self.zero, "_update_scale", lambda _overflow: None)

    def discard(self) -> None:
        self.engine.step()
