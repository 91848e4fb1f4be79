"""What keeps a data set in step with the model, and its scores honest."""

from collections.abc import Mapping
from typing import Any, Protocol

from zerotrain.protocols.data import Dataset, Stream


class ChecksModel(Protocol):
    """A data set that knows which models it fits. Otherwise the settings that both name must be equal."""

    def check_model(self, geometry: Mapping[str, Any], /) -> None:
        """Raise `InputError` if a model with these `geometry_settings` does not fit the data."""


class ServesEvaluation(Protocol):
    """A data set with settings that are only for training, such as augmentations."""

    def for_evaluation(self) -> Dataset | Stream:
        """A copy that gives each sample as it was recorded. The data set itself may still serve for training."""


class HoldsOut(Protocol):
    """A validation set that can tell whether the model trains on its samples."""

    def check_held_out(self, training: Any, /) -> None:
        """Raise `InputError` if `training`, which is data.train, has samples that it should not have."""
