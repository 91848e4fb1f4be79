"""The adapter for each stage."""

from zerotrain.engine.backends.colossalai.cpu import adapt_to_cpu, use_host_collectives
from zerotrain.engine.backends.colossalai.gemini import Gemini
from zerotrain.engine.backends.colossalai.plugins import DDP, LowLevelZero
from zerotrain.engine.backends.contract import Adapter, Setup
from zerotrain.runtime import devices


def wrap(setup: Setup) -> Adapter:
    if not devices.on_gpu():
        adapt_to_cpu()
        use_host_collectives()
    return {0: DDP, 3: Gemini}.get(setup.engine.zero, LowLevelZero)(setup)
