"""Steps mmengine's own schedulers on a stand-in optimizer, and reads the rate and momentum from it."""

import logging
import math
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from mmengine.registry import PARAM_SCHEDULERS

from zerotrain.integrations.mmengine.library import building
from zerotrain.integrations.mmengine.portable import unpack
from zerotrain.runtime.mesh import ranks

log = logging.getLogger(__name__)


class _Setting(NamedTuple):
    lr: float
    momentum: float


class MMEngineSchedule:
    """`config` is a list of schedulers. `counts` of the Runner's iterations make one update."""

    def __init__(
        self,
        config: list[dict[str, Any]],
        peak: float,
        total_steps: int,
        steps_per_epoch: Fraction,
        by_epoch: bool,
        counts: int = 1,
        momentum: float = 0.9,
        base_batch_size: int | None = None,
        batch_size: int | None = None,
        batch_size_per_rank: int | None = None,
        scope: str = "mmengine",
        imports: Any = None,
    ) -> None:
        if by_epoch and steps_per_epoch * counts % 1:
            log.warning(
                f"An epoch is {float(steps_per_epoch):.2f} steps, so its last step is filled from the next epoch. "
                "The Runner would train on a short batch, unless train_dataloader.drop_last is set."
            )
        if base_batch_size:
            if not batch_size:
                batch_size = (batch_size_per_rank or 1) * ranks.size()
            peak *= batch_size / base_batch_size
        self._by_epoch = by_epoch
        self._counts = counts
        self._epoch_length = math.ceil(steps_per_epoch * counts)
        # A Runner's epoch ends with a short batch. Keeping to its epochs lets the schedule reach its end.
        self._iterations_per_step = self._epoch_length / steps_per_epoch if by_epoch else counts
        epochs = (total_steps - 1) // steps_per_epoch + 1
        iterations = epochs * self._epoch_length if by_epoch else total_steps * counts
        self._optimizer = torch.optim.SGD([torch.zeros(1)], lr=peak, momentum=momentum)
        with building("param_scheduler", scope, imports):
            self._schedulers = [self._build(settings, epochs, iterations) for settings in unpack(config)]
        self._optimizer.step()
        self._values = [self._read()]

    def lr(self, updates: int) -> float:
        return self._at(updates).lr

    def momentum(self, updates: int) -> float | None:
        is_scheduled = any(scheduler.param_name == "momentum" for scheduler in self._schedulers)
        return self._at(updates).momentum if is_scheduled else None

    def _build(self, settings: dict[str, Any], epochs: int, iterations: int) -> Any:
        end = epochs if settings.get("by_epoch", True) else iterations
        # --steps may end the run before this scheduler begins.
        settings.setdefault("end", max(end, settings.get("begin", 0) + 1))
        given = {"optimizer": self._optimizer, "epoch_length": self._epoch_length}
        return PARAM_SCHEDULERS.build(settings, default_args=given)

    def _at(self, updates: int) -> _Setting:
        """An update takes the values of its last iteration."""
        iteration = math.floor(updates * self._iterations_per_step) + self._counts - 1
        while len(self._values) <= iteration:
            epoch_is_over = self._by_epoch and len(self._values) % self._epoch_length == 0
            self._step_schedulers(by_epoch=False)
            if epoch_is_over:
                self._step_schedulers(by_epoch=True)
            self._values.append(self._read())
        return self._values[iteration]

    def _step_schedulers(self, by_epoch: bool) -> None:
        for scheduler in self._schedulers:
            if scheduler.by_epoch == by_epoch:
                scheduler.step()

    def _read(self) -> _Setting:
        group = self._optimizer.param_groups[0]
        return _Setting(float(group["lr"]), float(group["momentum"]))
