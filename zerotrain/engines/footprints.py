"""What each engine holds in each phase of a step, counted in copies of the weights, of a shard and of a bucket.

The counts come from watching the adapters train a stack of equal layers on CPU. benchmarks/plan_accuracy.py checks
them on other models.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from zerotrain.config.schema import EngineConfig
from zerotrain.engines import support


@dataclass(frozen=True)
class Sizes:
    """Counts of trainable parameters: in all, in the largest tensor, outside all units, and in the largest unit."""

    parameters: int
    largest: int
    root: int
    unit: int
    ranks: int


@dataclass(frozen=True)
class Footprint:
    """Bytes on the device. `in_build` stands alone, and the others come on top of `resident`.

    `growing` builds up with the gradients in a backward pass, and `carried` is left from earlier micro-batches.
    """

    resident: float
    growing: float = 0
    carried: float = 0
    in_forward: float = 0
    in_backward: float = 0
    in_update: float = 0
    in_build: float = 0


class _Bytes:
    """`Sizes` in bytes of working weights, and the engine's settings."""

    def __init__(self, engine: EngineConfig, optimizer_bytes: float, sizes: Sizes, on_gpu: bool) -> None:
        width = 2 if engine.half_weights else 4
        self.whole, self.largest = width * sizes.parameters, width * sizes.largest
        self.root, self.unit = width * sizes.root, width * sizes.unit
        self.shard, self.ranks = self.whole / sizes.ranks, sizes.ranks
        self.bucket = min(engine.bucket_bytes, self.whole)
        self.accumulates, self.zero = engine.accumulate > 1, engine.zero
        # Half gradients are copied to fp32 for the update.
        self.widened = 2 * self.shard if engine.half_weights else 0
        # gloo gathers through a copy of the whole tensor.
        self.staged = not on_gpu
        self.prefetched = self.unit if on_gpu and engine.overlap else 0
        self.optimizer = optimizer_bytes
        if engine.offload != "none" and on_gpu:
            self.optimizer = self.widened = 0
            if engine.offload == "all":
                self.shard = 0
        elif engine.offload != "none" and not engine.half_weights and engine.backend != "torch":
            # The host's masters and their gradients are copies.
            self.optimizer += 2 * self.shard


def footprint(engine: EngineConfig, optimizer_bytes: float, sizes: Sizes, on_gpu: bool) -> Footprint:
    size = _Bytes(engine, optimizer_bytes, sizes, on_gpu)
    held = _MODELS[str(engine.backend)][engine.zero](size)
    if on_gpu or support.gathers_weights(engine):
        return held
    # The model is built in fp32 and then copied into the engine's own buffers.
    return replace(held, in_build=4 * sizes.parameters + size.whole + size.widened)


def _ddp(size: _Bytes) -> Footprint:
    # Whole tensors are dealt out to the ranks, so one may get more than its share.
    uneven = 2 * size.largest * (1 - 1 / size.ranks) if size.zero == 1 else 0
    # Gradients live in the buckets, except those that wait for a later micro-batch.
    return Footprint(2 * size.whole + size.optimizer + uneven, carried=size.whole * size.accumulates)


def _deepspeed_0(size: _Bytes) -> Footprint:
    held = Footprint(size.whole + size.optimizer, in_update=size.whole + 2 * max(size.bucket, size.largest))
    return _with_gradients(held, size.whole, size)


def _deepspeed_1_2(size: _Bytes) -> Footprint:
    in_update = max(size.whole * size.staged, 2 * size.shard + size.widened)
    held = Footprint(size.whole + size.optimizer, in_backward=size.bucket + size.largest, in_update=in_update)
    if size.zero == 1:
        return _with_gradients(held, size.whole, size)
    return replace(held, growing=size.shard, carried=size.shard * size.accumulates)


def _deepspeed_3(size: _Bytes) -> Footprint:
    resident = 2 * size.shard + size.optimizer + 2 * size.bucket
    return _with_units(Footprint(resident), size)


def _fsdp(size: _Bytes) -> Footprint:
    # It keeps fp32 shards alone, and makes half weights as it gathers. So its gradients are in fp32.
    resident = size.optimizer + (0 if size.widened else size.shard)
    held = _with_units(_with_gradients(Footprint(resident), size.widened or size.shard, size), size)
    if size.zero == 3:
        return held
    # At stage 2 each unit stays gathered until its gradients are done.
    units = size.whole - size.root - size.unit
    return replace(
        held, in_forward=held.in_forward + units, in_backward=held.in_backward + units, growing=held.growing - units
    )


def _low_level_zero(size: _Bytes) -> Footprint:
    gradients, buckets = size.whole if size.zero == 1 else size.shard, 2 * (size.bucket + size.largest)
    held = Footprint(size.whole + size.optimizer, in_backward=buckets, in_update=gradients + size.widened + buckets)
    return _with_gradients(held, gradients, size)


def _gemini(size: _Bytes) -> Footprint:
    return _with_units(Footprint(2 * size.shard + size.optimizer), size)


def _with_gradients(held: Footprint, gradients: float, size: _Bytes) -> Footprint:
    """Gradients that are made afresh in each step, and summed in place over its micro-batches."""
    return replace(held, carried=gradients) if size.accumulates else replace(held, growing=gradients)


def _with_units(held: Footprint, size: _Bytes) -> Footprint:
    """A unit is gathered, and so is its gradient, each through a buffer. The root stays until the pass ends."""
    gradients = held.carried + held.growing
    return replace(
        held,
        growing=held.growing + size.root,
        in_forward=size.root + 3 * size.unit + size.prefetched,
        in_backward=size.root + 4 * size.unit + size.prefetched,
        in_update=gradients + 4 * size.root,
    )


_MODELS: dict[str, list[Callable[[_Bytes], Footprint]]] = {
    "deepspeed": [_deepspeed_0, _deepspeed_1_2, _deepspeed_1_2, _deepspeed_3],
    "colossalai": [_ddp, _low_level_zero, _low_level_zero, _gemini],
    "torch": [_ddp, _ddp, _fsdp, _fsdp],
}
