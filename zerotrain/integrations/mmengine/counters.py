"""Keeps the counters in mmengine's MessageHub, which models read, as a Runner has them."""

from typing import Any

from mmengine.logging import MessageHub

from zerotrain.training.hooks import Hook
from zerotrain.utils import departures


class MMEngineCounters(Hook):
    """`counts` of the Runner's iterations make a step. A loop by iterations has one epoch.

    `unhonoured` names the parts of the Runner's config that would change the training, and have no counterpart.
    """

    def __init__(self, counts: int = 1, max_epochs: int = 1, unhonoured: list[str] | None = None) -> None:
        self._counts = counts
        self._max_epochs = max_epochs
        if unhonoured:
            parts = "".join(f"\n  {line}" for line in unhonoured)
            departures.current().require(
                "mmengine_settings",
                f"zerotrain does not honour these parts of the config:{parts}\nThe Runner would train another model.",
                "Take them out of the config, or write what they did as a zerotrain hook.",
            )

    def before_train(self, run: Any) -> None:
        found = {"max_iters": run.total_steps * self._counts, "max_epochs": self._max_epochs}
        MessageHub.get_current_instance().update_info_dict(found)
        self.after_step(run, None)

    def after_step(self, run: Any, result: Any) -> None:
        run.engine.model.iteration = run.step * self._counts
