"""What takes part in the loop: schedules and writers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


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


@dataclass(frozen=True)
class RunStart:
    """What a writer is told at each start.

    Attributes:
        id: It stays the same when the run is resumed.
        work_dir: The run folder.
        config: As in config.json, so with references in place of values from the environment.
        step: The steps done before this start. An earlier start may have reported later ones, which now run again.
    """

    id: str
    work_dir: Path
    config: dict[str, Any]
    step: int


class Writer(Protocol):
    """Takes a run's numbers, on rank 0. It may also be `Opens`, `TakesPictures`, `TakesTexts` and `Closes`."""

    def write(self, records: Sequence[Mapping[str, Any]], /) -> None:
        """Each record is a line of metrics.jsonl: its `split`, its `step`, and numbers by name."""


class Opens(Protocol):
    """A writer that wants the config, or keeps one record of a run over all its starts."""

    def open(self, start: RunStart, /) -> None:
        """It is called before anything else."""


class TakesPictures(Protocol):
    """A writer that shows what the metric has drawn in an evaluation."""

    def write_pictures(self, step: int, pictures: Mapping[str, Path], /) -> None:
        """The files by name. A sample has the same name at every step."""


class TakesTexts(Protocol):
    """A writer that shows the metric's sample texts of an evaluation."""

    def write_texts(self, step: int, texts: Mapping[str, Sequence[Mapping[str, str]]], /) -> None:
        """A table for each validation set, such as "val". Its rows are what the metric's `sample_texts` gave."""


class Closes(Protocol):
    """A writer that has something to finish."""

    def close(self, status: str, /) -> None:
        """`status` is "finished", "stopped" after a signal, or "failed"."""
