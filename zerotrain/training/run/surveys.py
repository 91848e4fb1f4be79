"""Asks the data sets what they hold, so that data which cannot teach are refused before the first step."""

from collections.abc import Mapping
from typing import Any

from zerotrain.errors import InputError
from zerotrain.protocols import has
from zerotrain.runtime import seeds
from zerotrain.runtime.mesh import ranks


def survey(dataset: Any, key: str) -> str | None:
    with seeds.state_kept():
        return dataset.survey(key == "data.train") if has(dataset, "survey") else None


def of_all(datasets: Mapping[str, Any]) -> list[str]:
    """The text for each data set that has one, by its key. All ranks call this, and rank 0 does the work."""
    found = ranks.broadcast_object(_texts(datasets) if ranks.rank() == 0 else [])
    if isinstance(found, InputError):
        raise found
    return found


def _texts(datasets: Mapping[str, Any]) -> list[str] | InputError:
    texts = []
    for key, dataset in datasets.items():
        try:
            if text := survey(dataset, key):
                texts.append(f"{key}: " + text.replace("\n", "\n  "))
        except InputError as error:
            return InputError(f"{key}: {error}")
    return texts
