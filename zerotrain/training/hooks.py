"""The points at which a user's code can join the loop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zerotrain.engines.engine import Engine, StepResult
from zerotrain.runtime import ranks
from zerotrain.training.job import Job


@dataclass
class Run:
    """What a hook sees of the run."""

    _job: Job
    work_dir: Path
    stop_requested: bool = False

    @property
    def step(self) -> int:
        """Steps done so far."""
        return self._job.progress.step

    @property
    def total_steps(self) -> int:
        return self._job.total_steps

    @property
    def epoch(self) -> int:
        return self._job.epoch

    @property
    def rank(self) -> int:
        return ranks.rank()

    @property
    def engine(self) -> Engine:
        return self._job.engine

    def stop(self) -> None:
        """End training early, as if it had reached its length. One rank's call is enough."""
        self.stop_requested = True


class Hook:
    """Override what you need. Every method runs on all ranks, and rank 0's state is the one that is saved."""

    def before_train(self, run: Run) -> None:
        """At every start, after any checkpoint has been loaded."""

    def after_step(self, run: Run, result: StepResult) -> None:
        """After every step, skipped ones included."""

    def after_evaluation(self, run: Run, scores: dict[str, float]) -> None:
        """After every evaluation."""

    def after_train(self, run: Run) -> None:
        """Once the run has reached its end and written its weights."""

    def state_dict(self) -> dict[str, Any]:
        """Numbers, text, tensors, lists and dicts, to be saved with each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


class Hooks:
    """The run's hooks. They need not derive from `Hook`."""

    def __init__(self, hooks: Sequence[Any]) -> None:
        self.hooks = hooks

    def call(self, event: str, *arguments: Any) -> None:
        for hook in self.hooks:
            if method := getattr(hook, event, None):
                method(*arguments)

    def state_dict(self) -> dict[str, Any]:
        return {key: hook.state_dict() for key, hook in self._keyed() if hasattr(hook, "state_dict")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, hook in self._keyed():
            if key in state:
                hook.load_state_dict(state[key])

    def _keyed(self) -> Iterator[tuple[str, Any]]:
        """By class and not by place, so that adding a hook does not hand it another's state."""
        names = [type(hook).__name__ for hook in self.hooks]
        for i, hook in enumerate(self.hooks):
            yield f"{names[i]}.{names[:i].count(names[i])}", hook
