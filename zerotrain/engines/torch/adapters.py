"""The adapter for each stage."""

from zerotrain.engines.contract import Adapter, Setup
from zerotrain.engines.torch.ddp import DDP, ZeroRedundancy
from zerotrain.engines.torch.fsdp import FSDP2


def wrap(setup: Setup) -> Adapter:
    return {0: DDP, 1: ZeroRedundancy}.get(setup.engine.zero, FSDP2)(setup)
