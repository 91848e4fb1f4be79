"""sync_bn in the plain loop: one process, and torch's own BatchNorm on the ranks' joined inputs.

Each rank's forward pass runs in a thread. Only one runs at a time, and it hands over at each BatchNorm layer.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from zerotrain.engine.transforms.own_norms import call_own_forward, has_own_forward
from zerotrain.runtime import seeds
from zerotrain.tensors.moments import Moments
from zerotrain.torch_internals import BatchNormBase


class PlainSyncBatchNorm:
    def __init__(self, layers: Sequence[Sequence[BatchNormBase]]) -> None:
        """Each rank's layers. The first rank's normalise for all."""
        self._turn = threading.Condition()
        self._running = 0
        self.layers = list(layers[0])
        # By thread: the layer that it waits at with its input, and then its output.
        self._waiting: dict[int, tuple[int, torch.Tensor]] = {}
        self._outputs: dict[int, torch.Tensor | Exception] = {}
        for of_rank in layers:
            for i, layer in enumerate(of_rank):
                layer.forward = functools.partial(self._forward, i, layer, layer.forward)  # type: ignore[method-assign]

    def run(self, passes: Sequence[Callable[[], Any]]) -> list[Any]:
        if not self.layers:
            return [one() for one in passes]
        self._running = len(passes)
        threads = torch.get_num_threads()
        with ThreadPoolExecutor(len(passes), initializer=torch.set_num_threads, initargs=(threads,)) as pool:
            return list(pool.map(self._run_one, passes))

    def _run_one(self, one: Callable[[], Any]) -> Any:
        with self._turn:
            try:
                return one()
            finally:
                self._running -= 1
                self._join_if_all_wait()

    def _forward(self, index: int, layer: BatchNormBase, plain: Callable[..., Any], *args: Any) -> torch.Tensor:
        if not layer.training:
            return plain(*args)
        if has_own_forward(layer):
            return call_own_forward("A norm", layer, lambda x, _weight, _bias: self._wait_for_all(index, x), *args)
        return self._wait_for_all(index, *args)

    def _wait_for_all(self, index: int, x: torch.Tensor) -> torch.Tensor:
        me = threading.get_ident()
        restore_generators = seeds.remember()
        self._waiting[me] = index, x
        self._join_if_all_wait()
        self._turn.wait_for(lambda: me in self._outputs)
        restore_generators()
        output = self._outputs.pop(me)
        if isinstance(output, Exception):
            raise output
        return output

    def _join_if_all_wait(self) -> None:
        if not self._waiting or len(self._waiting) < self._running:
            return
        index = min(layer for layer, _ in self._waiting.values())
        inputs = {thread: x for thread, (layer, x) in self._waiting.items() if layer == index}
        for thread in inputs:
            del self._waiting[thread]
        try:
            self._outputs |= zip(inputs, _normalise(self.layers[index], list(inputs.values())), strict=True)
        except Exception as error:
            self._outputs |= dict.fromkeys(inputs, error)
        self._turn.notify_all()


def _normalise(layer: BatchNormBase, inputs: list[Any]) -> list[Any]:
    if isinstance(inputs[0], Moments):
        return [_normalise_moments(layer, inputs)] * len(inputs)
    rows = [x.transpose(0, 1).flatten(1) for x in inputs]
    count = 1 if layer.num_batches_tracked is None else int(layer.num_batches_tracked.add_(1))
    rate = 1 / count if layer.momentum is None else layer.momentum
    with torch.enable_grad():
        joined = nn.functional.batch_norm(
            torch.cat(rows, 1)[None],
            layer.running_mean,
            layer.running_var,
            layer.weight,
            layer.bias,
            training=True,
            momentum=rate,
            eps=layer.eps,
        )
        parts = joined[0].split([row.shape[1] for row in rows], 1)
        return [
            part.reshape(x.transpose(0, 1).shape).transpose(0, 1).clone(memory_format=torch.contiguous_format)
            for part, x in zip(parts, inputs, strict=True)
        ]


def _normalise_moments(layer: BatchNormBase, inputs: list[Any]) -> Any:
    values = sum(x.values for x in inputs)
    with torch.enable_grad():
        mean = sum(x.mean * (x.values / max(values, 1)) for x in inputs)
        variance = sum((x.variance + (x.mean - mean) ** 2) * (x.values / max(values, 1)) for x in inputs)
        return BatchNormBase.forward(layer, Moments(mean, variance, values))  # type: ignore[arg-type]
