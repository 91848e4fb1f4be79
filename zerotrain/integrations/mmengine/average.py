"""The decay of an EMAHook, read from mmengine's own class for it."""

import math
from typing import Any

import torch
from mmengine.registry import MODELS

from zerotrain.integrations.mmengine.library import building
from zerotrain.integrations.mmengine.portable import unpack


class MMEngineDecay:
    """An `ema.schedule`. `config` is the averaged model, which starts in the Runner's iteration `first`, from 0."""

    def __init__(
        self, config: dict[str, Any], first: int = 0, counts: int = 1, scope: str = "mmengine", imports: Any = None
    ) -> None:
        with building("EMAHook", scope, imports):
            self._averaged = MODELS.build(unpack(config), default_args={"model": torch.nn.Module()})
        self._first = first
        self._counts = counts

    def __call__(self, updates: int) -> float:
        begin = updates * self._counts - self._first
        return math.prod(map(self._decay, range(begin, begin + self._counts)))

    def _decay(self, steps: int) -> float:
        if steps <= 0:
            return 0.0
        if steps % self._averaged.interval:
            return 1.0
        # What is left of a 1 that is moved towards 0.
        left = torch.ones((), dtype=torch.float64)
        self._averaged.avg_func(left, torch.zeros_like(left), self._averaged.steps.fill_(steps))
        return float(left)
