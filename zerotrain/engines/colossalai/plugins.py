"""Stages 0 to 2 on ColossalAI, through its Booster."""

import contextlib
from typing import Any

import colossalai
import torch
from colossalai.booster import Booster
from colossalai.booster.plugin import LowLevelZeroPlugin, TorchDDPPlugin

from zerotrain.engines.colossalai.hybrid_adam import before_update, build_optimizer
from zerotrain.engines.contract import Adapter, Piece, Setup, even_piece, even_runs, flat
from zerotrain.engines.replicated import NO_SECOND_SEND, Replicated, ddp_arguments
from zerotrain.runtime import ranks


class Boosted(Adapter):
    # Whether gradients may wait on each rank until the step's last micro-batch.
    can_delay_reduction = True

    def boost(self, setup: Setup, plugin: Any, name: str) -> None:
        self.description = f"ColossalAI {colossalai.__version__}, {name}"
        self.optimizer = build_optimizer(setup)
        self.booster = Booster(plugin=plugin)
        self.module, self.wrapper, *_ = self.booster.boost(setup.root, self.optimizer)

    def forward(self, token: torch.Tensor, last: bool) -> torch.Tensor:
        with self._reducing(last):
            return self.module(token)

    def backward(self, loss: torch.Tensor, last: bool) -> None:
        with self._reducing(last):
            self.booster.backward(loss, self.wrapper)

    def update(self) -> None:
        before_update(self.optimizer)
        self.wrapper.step()
        self.discard()

    def _reducing(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        if last or not self.can_delay_reduction:
            return contextlib.nullcontext()
        return self.booster.no_sync(self.module, self.wrapper)


class DDP(Replicated, Boosted):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        plugin = setup.call_with_options(TorchDDPPlugin, **ddp_arguments(setup))
        plugin.ddp_kwargs |= NO_SECOND_SEND
        self.boost(setup, plugin, "TorchDDPPlugin")


class LowLevelZero(Boosted):
    def __init__(self, setup: Setup) -> None:
        config = setup.engine
        setup.restore(setup.root, even_runs(setup.root))
        plugin = setup.call_with_options(
            LowLevelZeroPlugin,
            stage=config.zero,
            precision=config.precision if config.half_weights else "fp32",
            reduce_bucket_size_in_m=setup.bucket_elements / 2**20,
            overlap_communication=setup.overlap,
            cpu_offload=config.offload != "none",
            # In fp32 the working weights can be their own masters.
            master_weights=config.half_weights or config.offload != "none",
            cast_inputs=False,
        )
        self.boost(setup, plugin, f"LowLevelZeroPlugin, stage {config.zero}")
        self.can_delay_reduction = config.zero == 1
        self.parameters = setup.root.own()
        # The shared step scales the loss and has the norm, which this would compute again from an fp64 copy.
        self.wrapper.mixed_precision_mixin = None
        self.wrapper._compute_grad_norm = lambda **_: 0.0
        self.wrapper._unscale_and_clip_grads = lambda *_: None

    def pieces(self) -> dict[str, Piece]:
        masters = {name: self.wrapper.working_to_master_param[id(p)] for name, p in self.parameters.items()}
        return {
            name: even_piece(flat(m), self.parameters[name].numel(), ranks.rank(), m) for name, m in masters.items()
        }

    def gradients(self) -> dict[str, torch.Tensor]:
        return {
            name: even_piece(
                flat(self.wrapper.get_working_grad_by_param_id(id(p))), p.numel(), ranks.rank(), None
            ).weight
            for name, p in self.parameters.items()
        }

    def discard(self) -> None:
        self.wrapper.zero_grad()

    def refresh(self) -> None:
        for parameter in self.parameters.values():
            padded = self.wrapper._working_param_to_padded_working_param[parameter]
            padded.copy_(ranks.all_gather(self.wrapper.working_to_master_param[id(parameter)].to(padded)).view(-1))
