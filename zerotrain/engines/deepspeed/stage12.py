"""DeepSpeed's stages 1 and 2: each group is one flat buffer, cut into a partition per rank."""

import torch

from zerotrain.engines.contract import Piece, Setup, flat
from zerotrain.engines.deepspeed.base import ZeroAdapter, connect
from zerotrain.runtime import ranks


class Stage12(ZeroAdapter):
    def __init__(self, setup: Setup) -> None:
        setup.restore(setup.root, None)
        self.start(setup, connect(setup))
        self.take_over_checks("scaled_global_norm", lambda norm: norm)
        if not setup.engine.half_weights and setup.engine.offload == "none":
            self._drop_master_copy()
        self.mine = {name: p for name, p in self.parameters.items() if p._hp_mapping is not None}

    def _drop_master_copy(self) -> None:
        """In fp32 the working partition can be its own master, which saves 4 bytes per weight of it."""
        working = self.zero.parallel_partitioned_bit16_groups
        for master, partitions in zip(self.zero.single_partition_of_fp32_groups, working, strict=True):
            master.data = partitions[ranks.rank()].data
        self.zero._link_all_hp_params()

    def pieces(self) -> dict[str, Piece]:
        pieces = {}
        for name, parameter in self.mine.items():
            place = parameter._hp_mapping
            holder = self.zero.single_partition_of_fp32_groups[place.param_group_index]
            start, offset = place.lp_fragment_address.start, place.hp_fragment_address.start
            pieces[name] = Piece(int(start), flat(place.hp_fragment), holder, int(offset))
        return pieces

    def gradients(self) -> dict[str, torch.Tensor]:
        if self.zero.cpu_offload:
            self.zero._wait_for_offload_copies()
        return {
            name: flat(p._hp_mapping.get_lp_grad_fragment(p._index_in_param_group)) for name, p in self.mine.items()
        }

    def refresh(self) -> None:
        self.zero.update_lp_params()
