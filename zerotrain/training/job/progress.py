"""How far a run has come, as its checkpoints have it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from zerotrain.config import upgrade
from zerotrain.config.checking import check_section
from zerotrain.config.schema import CONFIG_VERSION


@dataclass
class Progress:
    """Steps include skipped ones, and `position` counts samples."""

    step: int = 0
    position: int = 0
    skips_in_a_row: int = 0
    evaluated_at: int | None = None
    best_step: int | None = None
    best_value: float | None = None
    # The length of the first epoch.
    samples: int | None = None
    # A hook has asked for the end, and the run has not got there yet.
    ending: bool = False
    # Replaced samples: in all, and in the last epoch that had one.
    bad_samples: int = 0
    bad_epoch: int = 0
    bad_in_epoch: int = 0
    # What trackers know the run by.
    id: str | None = None
    # The names of the labels, if data.train has them.
    classes: list[str] | None = None
    # The `config_version` that the run began with.
    began_with: int = CONFIG_VERSION
    # A checksum for each key of the config whose value came from an environment variable.
    variables: dict[str, str] = field(default_factory=dict)
    # The settings that the config has left to another trainer's checkpoint, from which the run went on.
    inherited: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_checkpoint(cls, stored: Mapping[str, Any]) -> "Progress":
        return check_section(cls, upgrade.present_progress(stored), "progress")

    def advance(self, samples: int, applied: bool) -> None:
        """Count a step that took so many `samples`."""
        self.step += 1
        self.position += samples
        self.skips_in_a_row = 0 if applied else self.skips_in_a_row + 1

    def roll_back(self, earlier: "Progress") -> None:
        """In place, since the parts of a run share this object."""
        vars(self).update(vars(earlier))

    def fit_to(self, samples: int) -> None:
        """On a data set of another size, go on in the same epoch."""
        epoch, offset = divmod(self.position, self.samples or samples)
        self.position = epoch * samples + min(offset, samples)
        self.samples = samples
