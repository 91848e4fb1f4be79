"""The peak memory of one rank: the process, the engine's footprint and the activations, followed through a step."""

from dataclasses import dataclass

import numpy as np

from zerotrain.config.schema import Config, EngineConfig
from zerotrain.engines import support
from zerotrain.engines.footprints import Footprint, Sizes
from zerotrain.memory.formula import ModelState, model_state_bytes
from zerotrain.memory.probe import Layout, Probe
from zerotrain.memory.timeline import Timeline

# The lean allocator keeps smaller tensors in a heap, which stays about as large as it has ever been.
_HEAP_BELOW = 2**20
# An allowance for CUDA's context, its libraries' work space and NCCL. It has not been measured.
_CUDA_BYTES = 2**30


@dataclass(frozen=True)
class Estimate:
    """Bytes per rank. The parts peak at different times, so `peak` is at most their sum.

    `offloaded` is the part of `state` that is off the device, and `buffers` what the engine holds beyond the formula.
    """

    state: ModelState
    offloaded: int
    buffers: int
    activations: int
    process: int
    peak: int


class Estimator:
    def __init__(self, config: Config, probe: Probe, ranks: int, on_gpu: bool) -> None:
        self._config, self._probe, self._ranks, self._on_gpu = config, probe, ranks, on_gpu
        self._timelines: dict[tuple[int, bool], Timeline] = {}
        self._inference = Timeline(probe.trace.without_saves())

    def estimate(self, engine: EngineConfig, layout: Layout, micro_batch: int) -> Estimate:
        probe, state = self._probe, self._state(engine)
        sizes = Sizes(
            probe.parameters.trainable, probe.parameters.largest, layout.root, layout.largest_unit, self._ranks
        )
        held = support.footprint(engine, state.optimizer, sizes, self._on_gpu)
        frozen = (
            state.weights
            - model_state_bytes(probe.parameters.trainable, self._ranks, engine, self._config.optimizer).weights
        )
        # A step's micro-batches are all loaded before the first runs, but they reach a GPU one at a time.
        batch = probe.sample_bytes * micro_batch * (1 if self._on_gpu else engine.accumulate)
        timeline, heap_below = self._timeline(engine, layout), 0 if self._on_gpu else _HEAP_BELOW
        heap = timeline.live_bytes(micro_batch, sizes_below=heap_below).max()
        large = timeline.live_bytes(micro_batch, sizes_from=heap_below)
        evaluation = held.resident + held.in_forward + self._evaluation_bytes(micro_batch)
        constant = frozen + probe.buffer_bytes
        peak = constant + max(_peak(held, timeline, large) + heap + batch, evaluation, held.in_build)
        if self._on_gpu:
            process, peak = _CUDA_BYTES, _CUDA_BYTES + peak
            offloaded = {"none": 0, "optimizer": state.optimizer, "all": state.total}[engine.offload]
        else:
            # The export reads each tensor in pieces, and puts it together.
            export = constant + held.resident + heap + 2 * 4 * probe.parameters.largest
            process, offloaded = probe.process_bytes, 0
            peak = max(process + peak, process + export, probe.floor_bytes)
        buffers = max(0, _peak(held, timeline, 0 * large) + constant - (state.total - offloaded))
        return Estimate(state, offloaded, int(buffers), int(large.max() + heap + batch), process, int(peak))

    def _state(self, engine: EngineConfig) -> ModelState:
        state = model_state_bytes(self._probe.parameters.trainable, self._ranks, engine, self._config.optimizer)
        frozen = 4 * self._probe.parameters.frozen // (self._ranks if support.shards_frozen_weights(engine) else 1)
        return ModelState(state.weights + frozen, state.gradients, state.optimizer)

    def _timeline(self, engine: EngineConfig, layout: Layout) -> Timeline:
        key = id(layout), not support.gathers_weights(engine)
        if key not in self._timelines:
            self._timelines[key] = Timeline(self._probe.trace, set(layout.recompute.modules), keeps_casts=key[1])
        return self._timelines[key]

    def _evaluation_bytes(self, micro_batch: int) -> float:
        if self._config.data.val is None:
            return 0
        samples = self._config.evaluation.batch_size or micro_batch
        live = self._inference.live_bytes(samples)[~self._inference.in_backward]
        return live.max(initial=0) + self._probe.sample_bytes * samples


def _peak(held: Footprint, timeline: Timeline, activations: np.ndarray) -> float:
    backward = held.in_backward + held.growing * timeline.arrived
    passes = activations + held.carried + np.where(timeline.in_backward, backward, held.in_forward)
    return held.resident + max(passes.max(), held.carried + held.growing + held.in_backward, held.in_update)
