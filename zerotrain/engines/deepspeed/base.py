"""What DeepSpeed's stages share: starting it, its Adam kernels, and driving its engine."""

from typing import Any
from unittest import mock

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

from zerotrain.engines import host_collectives, optimizers
from zerotrain.engines.contract import Adapter, Setup
from zerotrain.engines.deepspeed.adam import provide_kernel
from zerotrain.engines.deepspeed.settings import deepspeed_config
from zerotrain.errors import InputError
from zerotrain.runtime import devices


def connect(setup: Setup) -> dict[str, Any]:
    """Let DeepSpeed use the job's process group, and return its checked config."""
    if not devices.on_gpu():
        # Its shared-memory collective is no faster than gloo, and leaves 66 MiB per rank in /dev/shm.
        # Replacing the table, and not editing it, also spares seconds of probing every op.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        # It refuses fp16 weights unless oneDNN has fp16 kernels, but torch has portable ones.
        get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed()
    if not devices.on_gpu():
        deepspeed.comm.comm.cdb.all_gather_function = host_collectives.all_gather
        deepspeed.comm.comm.cdb.reduce_scatter_function = host_collectives.reduce_scatter
    config = deepspeed_config(setup)
    try:
        deepspeed.DeepSpeedConfig(config)
    except (ValueError, AssertionError) as error:
        raise InputError(f"DeepSpeed refuses engine.options.deepspeed: {error}") from None
    return config


def _build_optimizer(setup: Setup) -> torch.optim.Optimizer:
    config = setup.optimizer
    if not optimizers.wants_engine_adam(config):
        return setup.torch_optimizer()
    offloaded = setup.engine.offload != "none"
    cls = DeepSpeedCPUAdam if offloaded else FusedAdam
    if reason := provide_kernel(offloaded):
        return setup.without_kernel(cls.__name__, reason)
    # Both default to decoupled decay, whatever they are called.
    decoupled = {"adamw_mode" if offloaded else "adam_w_mode": config.type == "adamw"}
    return cls(setup.groups(), **optimizers.adam_arguments(config), **decoupled)


class DeepSpeedAdapter(Adapter):
    def start(self, setup: Setup, config: dict[str, Any]) -> None:
        self.description = f"DeepSpeed {deepspeed.__version__}, stage {setup.engine.zero}"
        self.parameters = setup.root.all_parameters()
        self.optimizer = _build_optimizer(setup)
        # The ranks have the same weights already.
        with mock.patch.object(deepspeed.DeepSpeedEngine, "_broadcast_model", lambda _engine: None):
            self.engine, self.zero, *_ = deepspeed.initialize(model=setup.root, optimizer=self.optimizer, config=config)
        on_host = setup.engine.offload != "none" or not devices.on_gpu()
        self.has_cpu_kernel = on_host and isinstance(self.optimizer, FusedAdam | DeepSpeedCPUAdam)

    def forward(self, token: torch.Tensor, last: bool) -> torch.Tensor:
        self.engine.set_gradient_accumulation_boundary(last)
        return self.engine(token)

    def backward(self, loss: torch.Tensor, last: bool) -> None:
        # Given the very tensor that it returned, stage 0 divides by the number of micro-batches regardless.
        self.engine.backward(loss.clone(), scale_wrt_gas=False)

    def update(self) -> None:
        if self.has_cpu_kernel:
            optimizers.forget_beta_powers(self.optimizer)
        self.engine.step()

    def close(self) -> None:
        self.engine.destroy()


class ZeroAdapter(DeepSpeedAdapter):
    """DeepSpeed clears its gradient buffers only in a step, so a discard is a step that is told of an overflow."""

    def take_over_checks(self, norm_method: str, norm: Any) -> None:
        """The shared step has the norm already. DeepSpeed would compute it again, from an fp64 copy."""
        self.discarding = False
        setattr(self.zero, norm_method, lambda: norm(torch.tensor(torch.inf if self.discarding else 0.0)))
        self.zero.check_overflow = lambda *_args, **_kwargs: None
        self.zero.unscale_and_clip_grads = lambda *_args: None
        self.zero.check_grad_overflow = True

    def discard(self) -> None:
        self.discarding = True
        self.engine.step()
        self.discarding = False
