"""The adapter for each stage."""

from zerotrain.engine.backends.contract import Adapter, Setup
from zerotrain.engine.backends.torch.ddp import DDP, ZeroRedundancy
from zerotrain.engine.backends.torch.fsdp import FSDP2


def wrap(setup: Setup) -> Adapter:
    return {0: DDP, 1: ZeroRedundancy}.get(setup.engine.zero, FSDP2)(setup)
