"""The states that a checkpoint holds beside the engine's: the hooks', the scheduler's and the place in a stream."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from zerotrain.checkpoint.hook_state import split_tensors
from zerotrain.config.read.resolving import secrets_by_key
from zerotrain.data.streaming.source import StreamSource
from zerotrain.errors import InputError
from zerotrain.protocols import has
from zerotrain.runtime.faults import guard
from zerotrain.secrets import redaction
from zerotrain.training.hooks import Hooks
from zerotrain.training.job.job import Job
from zerotrain.training.job.progress import Progress

log = logging.getLogger(__name__)

# Checkpoints hold these keys among those of the hooks, so they stay as they are whatever the classes are called.
SCHEDULER_KEY = "TorchScheduler.0"
STREAM_KEY = "PlaceInStream.0"

_STAND_IN = re.compile(r"\{\{secret of (.+?)\}\}")


class Stateful(Protocol):
    """A part of the run that a resume must put back. All ranks call both methods, and rank 0's state is saved."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


@dataclass
class PlaceInStream:
    """Where each part of an iterable data.train stands after the last step that was taken."""

    source: StreamSource
    progress: Progress

    def state_dict(self) -> dict[str, Any]:
        return self.source.state(self.progress.position)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.source.restore(state)


def named_states(job: Job) -> dict[str, Stateful]:
    """The job's own states, by their keys in a checkpoint."""
    states: dict[str, Stateful] = {}
    if job.schedule.scheduler:
        states[SCHEDULER_KEY] = job.schedule.scheduler
    if isinstance(job.source, StreamSource):
        states[STREAM_KEY] = PlaceInStream(job.source, job.progress)
    return states


class _Entry(NamedTuple):
    """`name` is for messages. An `owner` that is a hook may lack either method of `Stateful`."""

    key: str
    name: str
    owner: Stateful


class States:
    """Saves and restores the hooks and the named states. An error in a save is held until the ranks next agree."""

    def __init__(self, job: Job, hooks: Hooks) -> None:
        self._config = job.config
        self._entries = list(_entries(hooks, named_states(job)))

    def check(self, before_first_step: bool = False) -> None:
        """Find out now whether a save would fail. Before the first step, a hook may have no state to give yet."""
        self._collect(before_first_step)

    def to_store(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """The JSON values and the tensors, without the states that fail, and without the config's secrets."""
        collected = self._collect(before_first_step=False)
        return _without_secrets(collected, secrets_by_key(self._config))

    def restore(self, stored: dict[str, Any]) -> None:
        states = _with_secrets(stored, secrets_by_key(self._config))
        for key, name, owner in self._entries:
            if key in states:
                if states[key] or hasattr(owner, "load_state_dict"):
                    owner.load_state_dict(states[key])
            elif has(owner, "state_dict"):
                log.warning(f"The checkpoint has no state for the hook {name}, so that starts afresh.")

    def _collect(self, before_first_step: bool) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        values: dict[str, Any] = {}
        tensors: dict[str, torch.Tensor] = {}

        def take(entry: _Entry) -> None:
            try:
                state = entry.owner.state_dict()
            except Exception:
                if before_first_step:
                    return
                raise
            values[entry.key] = split_tensors(state, tensors, f"hooks/{entry.key}")
            if values[entry.key] and not hasattr(entry.owner, "load_state_dict"):
                raise InputError(f"The hook {entry.name} has state, and needs load_state_dict to resume.")

        for entry in self._entries:
            if hasattr(entry.owner, "state_dict"):
                guard.attempt(f"running {entry.name}.state_dict", take, entry)
        return values, tensors


def _entries(hooks: Hooks, states: Mapping[str, Stateful]) -> Iterator[_Entry]:
    """A hook's key goes by its class and not by its place, so that adding a hook does not hand it another's state."""
    taken = Counter[str]()
    for hook in hooks.hooks:
        name = type(hook).__name__
        yield _Entry(f"{name}.{taken[name]}", name, hook)
        taken[name] += 1
    for key, state in states.items():
        name = key.removesuffix(".0")
        # A user's hook may be called the same, and the state then has the next number.
        yield _Entry(f"{name}.{taken[name]}", name, state)


def _without_secrets(state: Any, secrets: Mapping[str, str]) -> Any:
    """`state` is plain values. Each secret gives way to the key of the config that it came from."""
    stand_ins = {secret: f"{{{{secret of {key}}}}}" for key, secret in secrets.items()}
    if not stand_ins:
        return state
    return _map_texts(state, lambda text: redaction.replace_all(text, stand_ins))


def _with_secrets(state: Any, secrets: Mapping[str, str]) -> Any:
    """Each stand-in gives way to the value that its key has today."""
    missing = set()

    def secret_for(stand_in: re.Match[str]) -> str:
        key = stand_in[1]
        if key not in secrets:
            missing.add(key)
        return secrets.get(key, stand_in[0])

    restored = _map_texts(state, lambda text: _STAND_IN.sub(secret_for, text))
    for key in sorted(missing):
        log.warning(f"The saved state of a hook or a stream had the secret in {key}, which this config lacks.")
    return restored


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if type(value) is str:
        return change(value)
    if isinstance(value, dict):
        return type(value)({_map_texts(key, change): _map_texts(item, change) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(_map_texts(item, change) for item in value)
    return value
