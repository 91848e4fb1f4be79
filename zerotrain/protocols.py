"""What zerotrain calls on the objects that you give it.

None of them has to derive from these classes, which are for your type checker and for reading. A protocol lists only
the methods that are required, and each optional method has a small protocol of its own.
"""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from zerotrain import spelling
from zerotrain.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from zerotrain.engines.step_result import StepResult
    from zerotrain.training.hooks import Run

__all__ = [
    "Collates",
    "Dataset",
    "DrawsPredictions",
    "FollowsEpochs",
    "Hook",
    "LoadsWeights",
    "Metric",
    "Model",
    "Predicts",
    "Schedule",
    "SchedulesMomentum",
    "WeighsLoss",
    "WritesResults",
]

log = logging.getLogger(__name__)


class Model(Protocol):
    """A `torch.nn.Module` that returns its loss. It may also be `WeighsLoss`, `Predicts` and `FollowsEpochs`."""

    def forward(self, batch: Any, /) -> "Tensor | Mapping[str, Any]":
        """The loss, or a dict. Its independent entries whose key contains "loss" are summed, and all are logged."""


class WeighsLoss(Protocol):
    """A model whose loss is a mean over something other than the samples, such as tokens or boxes."""

    def loss_weight(self, batch: Any, /) -> "float | Tensor | Mapping[str, float | Tensor | None] | None":
        """How many of those things the batch has, or None if the loss is a sum. A dict says this for single entries.

        It sees the batch before it moves to the device.
        """


class LoadsWeights(Protocol):
    """A model whose constructor loads some frozen parameters, which checkpoints can therefore leave out."""

    not_in_checkpoints: Collection[str]


class Predicts(Protocol):
    """A model that gives the metric something other than what `forward` returns."""

    def predict(self, batch: Any, /) -> Any:
        """What the metric gets. It runs in eval mode, with no gradients."""


class FollowsEpochs(Protocol):
    """A model that changes as training goes on."""

    def set_epoch(self, epoch: int, /) -> None:
        """Is told the epoch, from 0, at the start and before each step."""


class Dataset(Protocol):
    """A map-style data set. It may also be `Collates`."""

    def __len__(self) -> int:
        """The number of samples, which must be the same on all ranks."""

    def __getitem__(self, index: int, /) -> Any:
        """One sample. `random`, `numpy.random` and torch have just been seeded from the seed, epoch and index."""


class Collates(Protocol):
    """A data set whose samples torch's `default_collate` should not join."""

    def collate(self, samples: list[Any], /) -> Any:
        """One batch. Its tensors are moved to the device, however they nest."""


class Metric(Protocol):
    """Turns predictions into scores. It may also be `WritesResults` and `DrawsPredictions`."""

    def process(self, predictions: Any, batch: Any, /) -> Iterable[Any]:
        """One small record for each sample of the batch. It runs on all ranks."""

    def compute(self, records: Sequence[Any], /) -> Mapping[str, float]:
        """The scores, from each sample's record in the data set's order. It runs on rank 0."""


class WritesResults(Protocol):
    """A metric that serves `zerotrain eval --results DIR`."""

    def write(self, records: Sequence[Any], folder: Path, /) -> None:
        """Write the result files. It runs on rank 0."""


class DrawsPredictions(Protocol):
    """A metric that serves `zerotrain eval --draw DIR`."""

    def draw(self, predictions: Any, batch: Any, folder: Path, /) -> None:
        """Draw one batch. It runs on all ranks."""


class Schedule(Protocol):
    """A `schedule.custom`. It may also be `SchedulesMomentum`.

    If the config names it by its `type`, it is built with `peak`, `total_steps` and `steps_per_epoch` too.
    """

    def lr(self, updates: int, /) -> float:
        """The rate after this many applied updates."""


class SchedulesMomentum(Protocol):
    """A schedule that also sets SGD's momentum, or Adam's first beta."""

    def momentum(self, updates: int, /) -> float | None:
        """The value after this many applied updates. None leaves the optimizer's own."""


class Hook:
    """Your code inside the loop. Every method is optional and runs on all ranks, and rank 0's state is saved.

    Example:
        class StopWhenLow(zerotrain.Hook):
            def after_step(self, run, result):
                if result.loss < 0.02:
                    run.stop()
    """

    def before_train(self, run: "Run") -> None:
        """At every start, after any checkpoint has been loaded."""

    def after_step(self, run: "Run", result: "StepResult") -> None:
        """After every step, skipped ones included."""

    def after_evaluation(self, run: "Run", scores: dict[str, float]) -> None:
        """After every evaluation."""

    def after_train(self, run: "Run") -> None:
        """Once the run has reached its end and written its weights."""

    def state_dict(self) -> dict[str, Any]:
        """Numbers, text, tensors, numpy arrays, lists, tuples and dicts, to be saved with each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


# A metric is not here, as a command that needs its `write` or `draw` says so.
_OPTIONAL: dict[type, list[type]] = {
    Model: [WeighsLoss, Predicts, FollowsEpochs],
    Dataset: [Collates],
    Schedule: [SchedulesMomentum],
    Hook: [Hook],
}


def has(thing: Any, method: str) -> bool:
    """Whether `thing` has this optional method. A number, a layer, and the empty methods of `Hook` do not count."""
    found = getattr(thing, method, None)
    is_method = callable(found) and not hasattr(found, "forward")
    return is_method and getattr(found, "__func__", found) is not getattr(Hook, method, None)


def refuse_near_misses(thing: Any, protocol: type, key: str) -> None:
    """Raise if `thing`, at `key` of the config, has misspelt an optional method of a Model, Dataset, Schedule or Hook.

    Nothing would ever call that method. It is no error if `thing` has the right one too, or its code uses the name.
    """
    methods = {name: method for part in _OPTIONAL[protocol] for name, method in vars(part).items() if name[0] != "_"}
    # A hook is little else than its events, while a model has many methods for ends of its own.
    for name, meant in spelling.near_misses(thing, methods, loosely=protocol is Hook):
        found, known = f"{key} ({type(thing).__name__}) has a method {name}", ", ".join(methods)
        if not has(thing, meant):
            raise InputError(
                f"{found}, which would never be called. Did you mean {meant}? zerotrain looks for {known}. "
                "Begin a helper's name with an underscore."
            )
        if protocol is Hook:
            log.warning(f"{found}, which zerotrain never calls. It looks for {known}.")
