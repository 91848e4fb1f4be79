"""The adapter for each stage."""

from zerotrain.engine.backends.contract import Adapter, Setup
from zerotrain.engine.backends.deepspeed.imports import import_ahead
from zerotrain.engine.backends.deepspeed.stage0 import Stage0
from zerotrain.engine.backends.deepspeed.stage3 import Stage3
from zerotrain.engine.backends.deepspeed.stage12 import Stage12

import_ahead()


def wrap(setup: Setup) -> Adapter:
    return {0: Stage0, 3: Stage3}.get(setup.engine.zero, Stage12)(setup)
