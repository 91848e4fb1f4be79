"""DeepSpeed without sharding."""

import functools

from zerotrain.engine.backends.contract import Setup
from zerotrain.engine.backends.deepspeed.base import DeepSpeedAdapter, connect
from zerotrain.engine.backends.patching import patch
from zerotrain.engine.backends.replicated import Replicated


class Stage0(Replicated, DeepSpeedAdapter):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.start(setup, connect(setup))
        # No config key reaches this bucket, which would copy all gradients at once.
        in_buckets = functools.partial(self.engine.allreduce_gradients, setup.bucket_elements)
        patch(self.engine, "allreduce_gradients", in_buckets)
