"""One agent's forecast beside its truth, as the metrics and the pictures take it."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

SCORED_MODES = 6


@dataclass(frozen=True)
class Forecast:
    """Positions are in the agent's frame: it stands at the origin and faces +x. Steps are 0.1 s, from 0.1 s on."""

    row: int  # in the batch
    trajectories: np.ndarray  # (modes, steps, 2)
    scores: np.ndarray  # (modes,)
    object_type: int
    velocity: np.ndarray  # (2,), at the current step
    future: np.ndarray  # (80, 2)
    future_velocity: np.ndarray  # (80, 2)
    future_heading: np.ndarray  # (80,)
    future_valid: np.ndarray  # (80,)


def forecasts_by_scene(predictions: Mapping[str, Tensor], batch: Mapping[str, Any]) -> list[list[Forecast]]:
    """Split a batch, which has a row for each agent to predict, back into its scenes."""
    predicted = {key: predictions[key][:, :SCORED_MODES].double().cpu().numpy() for key in ("trajectories", "scores")}
    truth_keys = ("object_type", "velocity", "future", "future_velocity", "future_heading", "future_valid")
    columns = predicted | {key: batch[key].cpu().numpy() for key in truth_keys}
    forecasts = (
        Forecast(row=row, **{key: values[row] for key, values in columns.items()})
        for row in range(len(predicted["scores"]))
    )
    return [list(islice(forecasts, count)) for count in batch["targets_per_scene"].tolist()]
