"""What is known of DeepSpeed without importing it."""

from dataclasses import replace

from zerotrain.engines.facts import Facts
from zerotrain.engines.footprints import Bytes, Footprint, with_gradients, with_units


def _stage_0(size: Bytes) -> Footprint:
    held = Footprint(
        size.whole + size.slots, in_update=size.whole + max(2 * size.bucket, 2 * size.largest, size.in_rule)
    )
    return with_gradients(held, size.whole, size)


def _stage_1_2(size: Bytes) -> Footprint:
    in_update = max(size.whole * size.staged, 2 * size.shard + size.in_rule)
    # A rank's share is one run of all weights, laid end to end.
    resident = size.whole + size.slots + size.uneven(size.shard) + size.host_copies
    held = Footprint(resident, in_backward=size.bucket + size.largest, in_update=in_update)
    if size.zero == 1:
        return with_gradients(held, size.whole, size)
    return replace(held, growing=size.shard, carried=size.shard * size.accumulates)


def _stage_3(size: Bytes) -> Footprint:
    return with_units(Footprint(2 * size.shard + size.slots + size.host_copies + 2 * size.bucket), size)


FACTS = Facts(
    install="pip install 'zerotrain[deepspeed]'",
    version="0.20.3",
    is_pinned=True,
    launcher="deepspeed",
    launcher_programs=["deepspeed"],
    has_kernels=True,
    masters_from=1,
    gathers_from=3,
    shards_frozen_weights=True,
    offloads_from={"optimizer": 1, "all": 3},
    footprints=[_stage_0, _stage_1_2, _stage_1_2, _stage_3],
)
