"""The points at which a user's code can join the loop."""

import difflib
import inspect
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from zerotrain.checkpoint.hook_state import split_tensors
from zerotrain.engines.engine import Engine, StepResult
from zerotrain.errors import InputError
from zerotrain.runtime import guard, ranks
from zerotrain.training.job import Job

log = logging.getLogger(__name__)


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
        """Numbers, text, tensors, numpy arrays, lists, tuples and dicts, to be saved with each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


_METHODS = [name for name in vars(Hook) if not name.startswith("_")]


class Hooks:
    """The run's hooks. They need not derive from `Hook`. An error in one is held until the ranks next agree."""

    def __init__(self, hooks: Sequence[Any]) -> None:
        for i, hook in enumerate(hooks):
            _refuse_near_misses(hook, f"hooks[{i}] ({type(hook).__name__})")
        self.hooks = hooks
        # The trainer's own come first. They write weights, so after an error in one there is nothing to save.
        self.built_in: list[Any] = []

    def call(self, event: str, *arguments: Any) -> None:
        for hook in self.built_in:
            getattr(hook, event, lambda *_: None)(*arguments)
        for hook in self.hooks:
            if _has(hook, event):
                guard.attempt(f"running {type(hook).__name__}.{event}", getattr(hook, event), *arguments)

    def listen_to(self, event: str) -> bool:
        return any(_has(hook, event) for hook in self.hooks)

    def state_dict(self, too_early: bool = False) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """As it is stored, without the hooks that fail. If it is `too_early`, a hook may have none to give yet."""
        values: dict[str, Any] = {}
        tensors: dict[str, torch.Tensor] = {}

        def take(key: str, hook: Any) -> None:
            try:
                state = hook.state_dict()
            except Exception:
                if too_early:
                    return
                raise
            values[key] = split_tensors(state, tensors, f"hooks/{key}")
            if values[key] and not hasattr(hook, "load_state_dict"):
                raise InputError(f"The hook {type(hook).__name__} has state, and needs load_state_dict to resume.")

        for key, hook in self._keyed():
            if hasattr(hook, "state_dict"):
                guard.attempt(f"running {type(hook).__name__}.state_dict", take, key, hook)
        return values, tensors

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, hook in self._keyed():
            if key in state and (state[key] or hasattr(hook, "load_state_dict")):
                hook.load_state_dict(state[key])
            elif key not in state and _has(hook, "state_dict"):
                log.warning(f"The checkpoint has no state for the hook {type(hook).__name__}, so that starts afresh.")

    def _keyed(self) -> Iterator[tuple[str, Any]]:
        """By class and not by place, so that adding a hook does not hand it another's state."""
        names = [type(hook).__name__ for hook in self.hooks]
        for i, hook in enumerate(self.hooks):
            yield f"{names[i]}.{names[:i].count(names[i])}", hook


def _has(hook: Any, name: str) -> bool:
    method = getattr(hook, name, None)
    return bool(method) and getattr(method, "__func__", None) is not getattr(Hook, name)


def _refuse_near_misses(hook: Any, where: str) -> None:
    """A method that the hook's own code names is a helper, and one from an installed package is not the user's."""
    members = ((name, getattr(member, "__func__", member)) for name, member in inspect.getmembers_static(hook))
    functions = {name: inspect.unwrap(member) for name, member in members if inspect.isfunction(member)}
    codes = {name: function.__code__ for name, function in functions.items() if inspect.isfunction(function)}
    helpers = {name for code in codes.values() for name in _names_in(code)}
    for name, code in codes.items():
        if name in (*_METHODS, *helpers) or name.startswith("_") or "site-packages" in code.co_filename:
            continue
        cutoff = 0.0 if name.lower().startswith(("before", "after")) else 0.8
        for meant in difflib.get_close_matches(name.lower(), _METHODS, n=1, cutoff=cutoff):
            raise InputError(
                f"{where} has a method {name}, which would never be called. Did you mean {meant}? A hook may have "
                f"{', '.join(_METHODS)}. Begin a helper's name with an underscore."
            )


def _names_in(code: Any) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)
