"""DeepSpeed's stages 1 and 2: the weights are one flat buffer, cut into a partition per rank."""

import torch

from zerotrain.engine.backends.contract import Piece, Setup, flat
from zerotrain.engine.backends.deepspeed.base import ZeroAdapter, connect
from zerotrain.engine.backends.patching import patch, patched
from zerotrain.runtime.mesh import ranks


class Stage12(ZeroAdapter):
    def __init__(self, setup: Setup) -> None:
        setup.restore(setup.root, None)
        self.start(setup, connect(setup))
        self.never_update("scaled_global_norm", torch.tensor(torch.inf))
        # In bf16 it would not look at the norm otherwise.
        patch(self.zero, "check_grad_overflow", True)
        if not setup.engine.half_weights and setup.engine.offload == "none":
            self._drop_master_copy()
        self._link_pieces()
        self.mine = {name: p for name, p in self.parameters.items() if p._hp_mapping is not None}

    def _drop_master_copy(self) -> None:
        """In fp32 the working partition can be its own master, which saves 4 bytes per weight of it."""
        working = self.zero.parallel_partitioned_bit16_groups
        for master, partitions in zip(self.zero.single_partition_of_fp32_groups, working, strict=True):
            master.data = partitions[ranks.rank()].data

    def _link_pieces(self) -> None:
        """DeepSpeed maps the parameters in the model's order, even where round_robin_gradients has laid them anew."""
        with patched(self.zero, "bit16_groups", self.zero.round_robin_bit16_groups):
            self.zero._link_all_hp_params()

    def pieces(self) -> dict[str, Piece]:
        places = {name: parameter._hp_mapping for name, parameter in self.mine.items()}
        return {name: Piece(int(at.lp_fragment_address.start), flat(at.hp_fragment)) for name, at in places.items()}

    def gradients(self) -> dict[str, torch.Tensor]:
        if self.zero.cpu_offload:
            self.zero._wait_for_offload_copies()
        return {
            name: flat(p._hp_mapping.get_lp_grad_fragment(p._index_in_param_group)) for name, p in self.mine.items()
        }

    def refresh(self) -> None:
        masters = self.zero.single_partition_of_fp32_groups
        if self.offloaded:
            # They are rounded into pinned memory, as in DeepSpeed's own step.
            pinned = self.zero.param_buffer_of_bit16_for_cpu_offload_groups
            masters = [buffer.data.copy_(master.data) for buffer, master in zip(pinned, masters, strict=True)]
        with patched(self.zero, "single_partition_of_fp32_groups", masters):
            self.zero.update_lp_params()
