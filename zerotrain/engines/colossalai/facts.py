"""What is known of ColossalAI without importing it."""

from zerotrain.engines.facts import Facts
from zerotrain.engines.footprints import Bytes, Footprint, ddp, with_gradients, with_units

_VERSION = "0.5.0"


def _low_level_zero(size: Bytes) -> Footprint:
    gradients, buckets = size.whole if size.zero == 1 else size.shard, 2 * (size.bucket + size.largest)
    resident = size.whole + size.slots + size.host_copies
    held = Footprint(resident, in_backward=buckets, in_update=gradients + max(size.in_rule, buckets))
    return with_gradients(held, gradients, size)


def _gemini(size: Bytes) -> Footprint:
    return with_units(Footprint(2 * size.shard + size.slots + size.host_copies), size)


FACTS = Facts(
    install=f"pip install 'zerotrain[colossalai]' && pip install --no-deps colossalai=={_VERSION}",
    version=_VERSION,
    is_pinned=True,
    launcher="colossalai",
    launcher_programs=["colossalai"],
    has_kernels=True,
    masters_from=1,
    gathers_from=3,
    shards_frozen_weights=False,
    offloads_from={"optimizer": 1, "all": 3},
    footprints=[ddp, _low_level_zero, _low_level_zero, _gemini],
)
