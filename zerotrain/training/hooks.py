"""The points at which a user's code can join the loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zerotrain.engine.engine import Engine
from zerotrain.protocols import has, placeholder, refuse_near_misses
from zerotrain.protocols.step_result import StepResult
from zerotrain.runtime.faults import guard
from zerotrain.runtime.mesh import ranks
from zerotrain.training.job.job import Job


@dataclass
class Run:
    """What a hook sees of the run: how far it has come, its engine and its folder, and a way to end it.

    It is the public one of three. A `Job` is the data, engine and schedule with their one step, which `verify` and
    `bench` drive too. The `Trainer` is the loop around a job, which logs, evaluates, saves and calls the hooks.

    Example:
        class Unfreeze(zerotrain.Hook):
            def after_step(self, run, result):
                if run.step == run.total_steps // 2:
                    run.engine.model.requires_grad_(True)
    """

    _job: Job
    work_dir: Path
    stop_requested: bool = False

    @property
    def step(self) -> int:
        """Steps done so far."""
        return self._job.progress.step

    @property
    def total_steps(self) -> int:
        """The step at which the run ends."""
        return self._job.total_steps

    @property
    def epoch(self) -> int:
        """The epoch in which the next step begins, from 0."""
        return self._job.epoch

    @property
    def rank(self) -> int:
        """This process's number over all hosts, from 0."""
        return ranks.rank()

    @property
    def engine(self) -> Engine:
        """The engine, which holds the model. All ranks must call its methods alike."""
        return self._job.engine

    def stop(self) -> None:
        """End training early, as if it had reached its length. One rank's call is enough."""
        self.stop_requested = True


class Hook:
    """Your code inside the loop. Every method is optional and runs on all ranks, and rank 0's state is saved.

    Example:
        class StopWhenLow(zerotrain.Hook):
            def after_step(self, run, result):
                if result.loss < 0.02:
                    run.stop()
    """

    @placeholder
    def before_train(self, run: Run) -> None:
        """At every start, after any checkpoint has been loaded."""

    @placeholder
    def after_step(self, run: Run, result: StepResult) -> None:
        """After every step, skipped ones included."""

    @placeholder
    def after_evaluation(self, run: Run, scores: dict[str, float]) -> None:
        """After every evaluation."""

    @placeholder
    def after_train(self, run: Run) -> None:
        """Once the run has reached its end and written its weights."""

    @placeholder
    def state_dict(self) -> dict[str, Any]:
        """Numbers, text, tensors, numpy arrays, lists, tuples and dicts, to be saved with each checkpoint."""
        return {}

    @placeholder
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


class Hooks:
    """The run's hooks. They need not derive from `Hook`. An error in one is held until the ranks next agree."""

    def __init__(self, hooks: Sequence[Any]) -> None:
        for i, hook in enumerate(hooks):
            refuse_near_misses(hook, Hook, f"hooks[{i}]")
        self.hooks = hooks
        # The trainer's own come first. They write weights, so after an error in one there is nothing to save.
        self.built_in: list[Any] = []

    def call(self, event: str, run: Run, *details: Any) -> None:
        for hook in self.built_in:
            if hasattr(hook, event):
                getattr(hook, event)(run, *details)
        if not self.listen_to(event):
            return
        sharded = run.engine.state.sharded
        before = sharded.structure.remember()
        for hook in self.hooks:
            if has(hook, event):
                guard.attempt(f"running {type(hook).__name__}.{event}", getattr(hook, event), run, *details)
        # Once the weights are written, the model may be changed at will.
        if event != "after_train":
            guard.attempt("checking the model after the hooks", sharded.structure.check_or_undo, before)
        guard.attempt("taking what the hooks wrote", sharded.writes.meet, True)

    def listen_to(self, event: str) -> bool:
        return any(has(hook, event) for hook in self.hooks)
