"""DeepSpeed's stage 3: each parameter is cut into an equal run per rank."""

from typing import Any

import deepspeed
import torch
from torch import nn

from zerotrain.engine.backends.contract import Piece, Setup, even_piece, even_runs, flat
from zerotrain.engine.backends.deepspeed.base import ZeroAdapter, connect
from zerotrain.engine.transforms.precision import weight_dtype
from zerotrain.runtime import devices


class Stage3(ZeroAdapter):
    def __init__(self, setup: Setup) -> None:
        config = connect(setup)
        _partition_gate_by_gate(setup, config)
        self.start(setup, config)
        self.never_update("_get_norm_groups", [torch.tensor(torch.inf)])
        self.gather_stream = self.zero.parameter_offload._DeepSpeedZeRoOffload__allgather_stream
        # DeepSpeed has no masters for frozen parameters. These keep the exact values for checkpoints.
        self.frozen = {
            name: flat(p.ds_tensor).to("cpu", torch.float32) if setup.engine.half_weights else flat(p.ds_tensor)
            for name, p in self.parameters.items()
            if not p.requires_grad
        }

    def pieces(self) -> dict[str, Piece]:
        pieces = {}
        for name, parameter in self.parameters.items():
            if name in self.frozen:
                pieces[name] = even_piece(self.frozen[name], parameter.ds_numel)
            else:
                masters, run = self._place(parameter)
                pieces[name] = even_piece(flat(masters)[run], parameter.ds_numel)
        return pieces

    def gradients(self) -> dict[str, torch.Tensor]:
        partitions = self.zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        if self.zero.offload_optimizer:
            devices.synchronize()
        gradients = {}
        for name, parameter in self.parameters.items():
            if name not in self.frozen:
                masters, run = self._place(parameter)
                padded = flat(masters.grad)[run] if self.zero.offload_optimizer else partitions[parameter.ds_id]
                gradients[name] = even_piece(padded, parameter.ds_numel).weight
        return gradients

    def forward(self, token: torch.Tensor, last: bool) -> torch.Tensor:
        # DeepSpeed gathers on a stream of its own, which nothing but its timers would hold back until an update or a
        # refresh has written the weights.
        if self.gather_stream is not None:
            self.gather_stream.wait_stream(torch.cuda.current_stream())
        return super().forward(token, last)

    def refresh(self) -> None:
        self.zero._partition_all_parameters()
        for name, master in self.frozen.items():
            flat(self.parameters[name].ds_tensor).copy_(master)
        self._copy_masters()

    def publish(self) -> None:
        self.discard()
        self._copy_masters()

    def _copy_masters(self) -> None:
        for group in range(len(self.zero.fp16_groups)):
            self.zero._reassign_or_swap_out_partitioned_parameters(group)
        self.zero.invalidate_secondary_tensor()

    def _place(self, parameter: Any) -> tuple[torch.Tensor, slice]:
        group, offset, length = self.zero.grad_position[self.zero.get_param_id(parameter)]
        return self.zero.fp32_partitioned_groups_flat[group], slice(offset, offset + length)


def _partition_gate_by_gate(setup: Setup, config: dict[str, Any]) -> None:
    """Only one gate's parameters are whole at a time."""
    dtype = weight_dtype(setup.engine)
    partitioner = deepspeed.zero.Init(module=nn.Module(), config_dict_or_path=config, dtype=dtype)
    for gate in setup.root.all_gates():
        setup.restore(gate, even_runs(gate))
        for parameter in gate.own().values():
            parameter.data = parameter.data.to(partitioner.local_device, dtype)
            # DeepSpeed's own conversion would first send rank 0's copy to the others again.
            partitioner._convert_to_deepspeed_param(parameter)
            parameter.partition()
