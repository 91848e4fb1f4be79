"""How far a run has come, as its checkpoints have it."""

from dataclasses import dataclass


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
    # It began before the shipped configs were revised.
    keeps_old_recipe: bool = False
    # The names of the labels, if data.train has them.
    classes: list[str] | None = None
    # The run's model and data sets were checked against each other when it began, so they must go on agreeing.
    checks_agreement: bool = False

    def fit_to(self, samples: int) -> None:
        """On a data set of another size, go on in the same epoch."""
        epoch, offset = divmod(self.position, self.samples or samples)
        self.position, self.samples = epoch * samples + min(offset, samples), samples
